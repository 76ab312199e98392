"""The norm of gradients that are spread over several ranks, however the model is split.

Each rank gives a row for each of its gradients: the square of its part's norm, and a key made from
the parameter's name and some of its values. Rows with one key are copies, and count once. So
nothing needs to know whether a plain tensor is a replica, a shard or a pipeline stage's own.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import traincore
from traincore_monitor._tensors import local_shard, local_square

_SAMPLE = 16
_SPARE_ROWS = 16
_TAG_MASK = 0xFFFF  # the low bits of a key say which norm its row belongs to
_MULTIPLIER = 0x2545F4914F6CDD1D


class Squares(NamedTuple):
    """This rank's part of one optimizer's gradients."""

    parameters: list[Tensor]
    squares: Tensor
    """One for each parameter."""
    capacity: int
    """How many parameters the optimizer has, with or without a gradient."""


def squares_of(parameters: Sequence[Tensor], scale: Tensor | None) -> Squares | None:
    """Call it while the gradients are there. `scale` is a loss scale that they still carry."""
    parts = [(each, local_square(each)) for each in parameters if each.grad is not None]
    if not parts:
        return None
    device = parts[0][1].device
    squares = torch.stack([square.to(device) for _, square in parts])
    squares = squares if scale is None else squares / scale.to(device).double().square()
    return Squares([each for each, _ in parts], squares, len(parameters))


class GlobalNorms:
    """Combines the ranks' squares. Every rank makes one, and calls it in the same steps."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._device = _device_for_collectives(state)
        self._rows = 0
        self._indices: dict[tuple[int, torch.device], Tensor] = {}

    def is_same_everywhere(self, number: int) -> bool:
        """Waits for the device."""
        return self._largest(number) == -self._largest(-number)

    def combine(self, parts: Mapping[str, Squares]) -> dict[str, Tensor]:
        """The global norm for each of this rank's names. Only the first call waits for a device."""
        names = {id(each): name for name, each in _named_parameters(self._state)}
        if not self._rows:
            capacity = sum(each.capacity for each in parts.values())
            self._rows = self._largest(max(capacity, len(names))) + _SPARE_ROWS
        # A model that has outgrown the rows puts several gradients in each.
        count = sum(len(each.parameters) for each in parts.values())
        per_row = math.ceil(count / max(self._rows - len(parts), 1))
        rows = [self._rows_of(name, each, names, per_row) for name, each in parts.items()]
        own = torch.cat([*rows, self._zeros(self._rows, 2)])[: self._rows]
        dist.all_gather(list(gathered := self._zeros(dist.get_world_size(), self._rows, 2)), own)
        keys, squares = gathered.reshape(-1, 2).T.contiguous()
        ordered = keys.sort().values
        copies = torch.searchsorted(ordered, keys, right=True) - torch.searchsorted(ordered, keys)
        shares, tags = squares.view(torch.float64) / copies, keys & _TAG_MASK
        return {name: shares.where(tags == _tag(name), 0).sum().sqrt() for name in parts}

    def _rows_of(self, name: str, part: Squares, names: Mapping[int, str], per_row: int) -> Tensor:
        places = [_place(names.get(id(p), str(i)), p) for i, p in enumerate(part.parameters)]
        keys = torch.tensor(places, device="cpu").to(self._device, non_blocking=True)
        samples = torch.stack([self._sample(each) for each in part.parameters])
        # A weight that is still all zeros or ones looks like any other, so its gradient decides.
        squares, is_constant = part.squares.to(self._device), (samples == samples[:, :1]).all(1)
        samples[:, 0] = squares.float().where(is_constant, samples[:, 0])
        for column in samples.view(torch.int32).T:
            keys = keys * _MULTIPLIER + column
        keys, squares = _sums(keys, per_row), _sums(squares, per_row)
        keys = keys * _MULTIPLIER & ~_TAG_MASK | _tag(name)
        return torch.stack([keys, squares.view(torch.int64)], dim=1)

    def _sample(self, parameter: Tensor) -> Tensor:
        values = local_shard(parameter.detach())
        if parts := traincore.TensorParts.of(values):
            values = next(iter(parts.tensors()), values)
        if not values.numel() or values.layout is not torch.strided:
            return torch.zeros(_SAMPLE, dtype=torch.float32, device=self._device)
        key = size, device = values.numel(), values.device
        if key not in self._indices:
            self._indices[key] = torch.arange(_SAMPLE, device=device) * (size - 1) // (_SAMPLE - 1)
        sample = values.reshape(-1)[self._indices[key]]
        return (sample.real if sample.is_complex() else sample).to(self._device, torch.float32)

    def _largest(self, number: int) -> int:
        value = torch.tensor([number], device=self._device)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return int(value)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=self._device)


def _named_parameters(state: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    modules = {entry: each for entry, each in state.items() if isinstance(each, nn.Module)}
    return [pair for entry, each in modules.items() for pair in each.named_parameters(entry)]


def _place(name: str, parameter: Any) -> int:
    """Tells apart the ranks of a `DTensor`'s mesh, whatever their values."""
    mesh = getattr(parameter, "device_mesh", None)
    coordinate = None if mesh is None else mesh.get_coordinate()
    return zlib.crc32(ascii((name, parameter.shape, coordinate)).encode())


def _sums(values: Tensor, size: int) -> Tensor:
    return nn.functional.pad(values, (0, -len(values) % size)).reshape(-1, size).sum(1)


def _tag(name: str) -> int:
    return zlib.crc32(ascii(name).encode()) & _TAG_MASK


def _device_for_collectives(state: Mapping[str, Any]) -> torch.device:
    """The accelerator, if it is in use and has a back end of its own, such as NCCL."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    kind = next((kind for kind, name in backends.items() if name != backends.get("cpu")), "cpu")
    if "cpu" in backends and not getattr(getattr(torch, kind), "is_initialized", bool)():
        kind = "cpu"
    devices = (each.device for _, each in _named_parameters(state))
    return next((each for each in devices if each.type == kind), torch.device(kind))
