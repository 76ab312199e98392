"""A small sample of a run's weights, taken without waiting for a device."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from traincore._compat.cuda import CudaCopy
from traincore._compat.subclasses import TensorParts
from traincore._state.modules import bare_parameters

T = TypeVar("T")
Getter = Callable[[], Any]

_TRAINED_TENSORS = 8
_OTHER_TENSORS = 4
_ELEMENTS = 256
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class WeightSample:
    """The same elements of a few tensors. Those from a GPU arrive while training goes on."""

    def __init__(self, taken: Mapping[str, torch.Tensor]) -> None:
        self.epsilon = max((torch.finfo(each.dtype).eps for each in taken.values()), default=0.0)
        """The relative size of a rounding step in the coarsest dtype."""
        self.is_on_cpu = all(each.is_cpu for each in taken.values())
        self._rows: list[tuple[list[str], torch.Tensor]] = []
        self._copies: list[CudaCopy] = []
        for device in dict.fromkeys(each.device for each in taken.values()):
            names = [name for name, each in taken.items() if each.device == device]
            rows = torch.stack([taken[name] for name in names])
            if rows.is_cuda:
                self._copies.append(copy := CudaCopy(rows))
                rows = copy.tensor
            self._rows.append((names, rows))

    def is_ready(self) -> bool:
        return all(copy.is_done() for copy in self._copies)

    def values(self) -> dict[str, NDArray[np.float64]]:
        """By the tensor's name. This waits for the device unless `is_ready`."""
        for copy in self._copies:
            copy.synchronize()
        return {
            name: row
            for names, rows in self._rows
            for name, row in zip(names, rows.cpu().double().numpy(), strict=True)
        }


class WeightSampler:
    """Chooses a few tensors of the state once, and looks them up anew for each sample."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._entries: list[str] | None = None
        self._chosen: dict[str, Getter] = {}
        self._indices: dict[tuple[int, torch.device], torch.Tensor] = {}

    def sample(self) -> WeightSample:
        if self._entries != list(self._state):
            self._choose()
        taken = {}
        for name, get in self._chosen.items():
            if (tensor := _local_tensor(get)) is not None:
                flat = tensor.detach().reshape(-1)
                taken[name] = flat.index_select(0, self._indices_for(tensor))  # MPS has no take
        if len(taken) < len(self._chosen):  # the model has changed
            self._entries = None
        return WeightSample(taken)

    def _choose(self) -> None:
        found: dict[int, tuple[str, Getter, bool]] = {}
        for name, tensor, get in _tensors_of(self._state):
            found.setdefault(id(tensor), (name, get, tensor.requires_grad))
        trained: list[tuple[str, Getter]] = []
        others: list[tuple[str, Getter]] = []
        for name, get, is_trained in sorted(found.values(), key=lambda each: each[0]):
            (trained if is_trained else others).append((name, get))
        chosen = [*_spread(trained, _TRAINED_TENSORS), *_spread(others, _OTHER_TENSORS)]
        self._chosen = {name: get for name, get in chosen if _local_tensor(get) is not None}
        self._entries = list(self._state)

    def _indices_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """Steps of the golden ratio, so that the first few are as well spread as all."""
        key = size, device = tensor.numel(), tensor.device
        if key not in self._indices:
            stride = round(size * 0.618)
            while math.gcd(stride, size) > 1:
                stride += 1
            self._indices[key] = torch.arange(_ELEMENTS, device=device) * stride % size
        return self._indices[key]


def _tensors_of(state: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor, Getter]]:
    """Modules' parameters, tensors in the state or its dicts, and last what optimizers train."""
    for entry, thing in state.items():
        if isinstance(thing, nn.Module):
            paths = (path for path, _ in thing.named_parameters(remove_duplicate=False))
            for (name, parameter), path in zip(bare_parameters(thing).items(), paths, strict=True):
                yield f"{entry}.{name}", parameter, partial(attrgetter(path), thing)
        elif isinstance(thing, torch.Tensor):
            yield entry, thing, partial(state.get, entry)
        elif isinstance(thing, dict):
            for key, value in thing.items():
                if isinstance(value, torch.Tensor) and isinstance(key, str):
                    yield f"{entry}[{key!r}]", value, partial(thing.get, key)
    for entry, thing in state.items():
        for number, group in enumerate(parameter_groups(thing)):
            for index, parameter in enumerate(group["params"]):
                name = f"{entry}.param_groups[{number}]['params'][{index}]"
                yield name, parameter, partial(group["params"].__getitem__, index)


def parameter_groups(thing: object) -> Sequence[Mapping[str, Any]]:
    """An optimizer's groups, also through a wrapper. Empty for anything else."""
    groups = None if isinstance(thing, nn.Module) else getattr(thing, "param_groups", None)
    return groups if isinstance(groups, list) else ()


def _local_tensor(get: Getter) -> torch.Tensor | None:
    """This rank's part of the tensor, or None if it is gone or cannot be sampled."""
    try:
        tensor = get()
    except (AttributeError, IndexError):
        return None
    if type(tensor) is not nn.Parameter and hasattr(tensor, "to_local"):
        tensor = tensor.detach().to_local()
    if isinstance(tensor, torch.Tensor) and (parts := TensorParts.of(tensor)):
        tensor = next((each for each in parts.tensors() if each.dtype in _DTYPES), None)
    if type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.dtype not in _DTYPES:
        return None
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    # FSDP frees the storage of parameters that are not in use.
    return tensor if tensor.numel() and tensor.untyped_storage().nbytes() else None


def _spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, evenly spaced from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]
