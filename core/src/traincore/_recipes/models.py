"""A model's device, precision and evaluation mode, and the wrappers around it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, Literal

import torch
from torch import nn

from traincore._compat import fsdp1
from traincore._compat.nn import uncompiled
from traincore._recipes.arguments import check_kind
from traincore._recipes.batches import to_device
from traincore._types.errors import ConfigError

Device = str | int | torch.device | None
Precision = Literal["bf16", "fp16"] | torch.dtype | None

_AUTOCAST_DTYPES: dict[object, torch.dtype | None] = {
    None: None,
    torch.float32: None,
    "bf16": torch.bfloat16,
    torch.bfloat16: torch.bfloat16,
    "fp16": torch.float16,
    torch.float16: torch.float16,
}


class Placement:
    """The device and the autocast precision that a model runs with.

    The constructor moves the model, and `move` moves a batch. With `device=None` nothing is moved.
    """

    def __init__(self, model: nn.Module, device: Device, precision: Precision) -> None:
        check_kind("model", model, nn.Module, "a torch.nn.Module")
        if precision not in list(_AUTOCAST_DTYPES):
            raise ConfigError(f'precision must be "bf16", "fp16" or None, but it is {precision!r}.')
        self.dtype = _AUTOCAST_DTYPES[precision]
        self._moves = device is not None
        self.device = _device_of(model) if device is None else _usable(device)
        if self._moves:
            model.to(self.device)

    def move(self, batch: Any) -> Any:
        return to_device(batch, self.device) if self._moves else batch

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype) if self.dtype else nullcontext()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn on evaluation mode and `no_grad`. On exit, each module gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes:  # parents first: `train` also sets the children
            if module.training != was_training:
                module.train(was_training)


def unwrap(model: nn.Module) -> list[nn.Module]:
    """The model and each module that it wraps, outermost first. The last is no wrapper."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return [model, *unwrap(model.module)]
    inner = uncompiled(model)
    return [model] if inner is None else [model, *unwrap(inner)]


def ddp_wrapper_of(model: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    kind = nn.parallel.DistributedDataParallel
    return next((module for module in unwrap(model) if isinstance(module, kind)), None)


def is_sharded(model: nn.Module) -> bool:
    if fsdp1.units_in(model):  # its `state_dict` would gather it
        return True
    return any(hasattr(each, "device_mesh") for each in model.state_dict().values())


def _device_of(model: nn.Module) -> torch.device:
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _usable(device: str | int | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except Exception as error:  # each back end raises a different type when it is missing
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"device={device!r} cannot be used here: {reason}") from error
