"""Running a model: where, at what precision, in which mode, and inside which wrappers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, Literal

import torch
from torch import nn

from traincore._recipes.arguments import check_kind
from traincore._recipes.batches import moved
from traincore._types.errors import ConfigError

Device = str | int | torch.device | None
Precision = Literal["bf16", "fp16"] | torch.dtype | None

_AUTOCAST_TYPES: dict[object, torch.dtype | None] = {
    None: None,
    torch.float32: None,
    "bf16": torch.bfloat16,
    torch.bfloat16: torch.bfloat16,
    "fp16": torch.float16,
    torch.float16: torch.float16,
}


class Placement:
    """Moves the model to `device` at once, and batches on request. With None, nothing moves."""

    def __init__(self, model: nn.Module, device: Device, precision: Precision) -> None:
        check_kind("model", model, nn.Module, "a torch.nn.Module")
        if precision not in list(_AUTOCAST_TYPES):
            raise ConfigError(f'precision must be "bf16", "fp16" or None, but it is {precision!r}.')
        self.dtype = _AUTOCAST_TYPES[precision]
        self._moves = device is not None
        self.device = _device_of(model) if device is None else _usable(device)
        if self._moves:
            model.to(self.device)

    def move(self, batch: Any) -> Any:
        return moved(batch, self.device) if self._moves else batch

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype) if self.dtype else nullcontext()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode and no gradients. Each module then gets back the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes:  # parents first, so that their children have the say
            if module.training != was_training:
                module.train(was_training)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The model and what it wraps, outermost first. The last is the bare model."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return [model, *layers_of(model.module)]
    compiled = model._modules.get("_orig_mod")  # torch.compile, recognised without importing it
    return [model] if compiled is None else [model, *layers_of(compiled)]


def distributed_in(model: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    kind = nn.parallel.DistributedDataParallel
    return next((layer for layer in layers_of(model) if isinstance(layer, kind)), None)


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(each, "device_mesh") for each in model.state_dict().values())


def _device_of(model: nn.Module) -> torch.device:
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _usable(device: str | int | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except Exception as error:  # each back end has its own way to say that it is missing
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"device={device!r} cannot be used here: {reason}") from error
