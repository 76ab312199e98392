"""Finds the tensors in a run's state, and computes statistics without changing them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn

import traincore
from traincore_monitor._compat import is_persistent_buffer

_HISTOGRAM_SAMPLE = 1 << 16
_HALVES = (torch.float16, torch.bfloat16)
_INEXACT = (*_HALVES, torch.float32, torch.float64, torch.complex64, torch.complex128)


def named_tensors(state: Mapping[str, Any], *, buffers: bool) -> Iterator[tuple[str, Tensor]]:
    """The weights of the state's modules, that hold floats, named `ENTRY.NAME`."""
    for entry, thing in state.items():
        if isinstance(thing, nn.Module):
            others = _saved_buffers(thing, entry) if buffers else ()
            for name, tensor in chain(thing.named_parameters(entry), others):
                if _holds_floats(tensor):
                    yield name, tensor


def norm(gradients: Iterable[Tensor]) -> Tensor:
    """The total 2-norm, as a tensor on the gradients' device."""

    def part(gradient: Tensor) -> Tensor:
        values = _stored_values(gradient)
        is_half = values.dtype in _HALVES  # a norm in half precision overflows or is too coarse
        return torch.linalg.vector_norm(values, dtype=torch.float32) if is_half else values

    return nn.utils.get_total_norm([part(gradient) for gradient in gradients])


def histogram(tensor: Tensor, scale: Tensor | None = None) -> traincore.Histogram:
    """A large tensor is sampled at even intervals, so that a whole model fits a sink's queue."""
    values = _stored_values(_local_shard(tensor)).flatten()
    size = values.numel()
    # A stride that shares a factor with the shape would sample only some of the columns.
    stride = next(n for n in count(size // _HISTOGRAM_SAMPLE + 1) if math.gcd(n, size) == 1)
    values = values[::stride].abs() if values.is_complex() else values[::stride]
    return traincore.Histogram(values if scale is None else values / scale.to(values.device))


def is_finite(tensor: Tensor) -> bool:
    """Waits for the device. The sum is tried first, because it is quick and needs no memory."""
    values = _stored_values(_local_shard(tensor))
    return bool(values.sum().isfinite() or values.isfinite().all())


def _saved_buffers(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The persistent buffers. `state_dict` is not used: it runs hooks, and may wait for ranks."""
    for path, part in module.named_modules(prefix=prefix):
        for name, buffer in part.named_buffers(recurse=False):
            if is_persistent_buffer(part, name):
                yield f"{path}.{name}", buffer


def _holds_floats(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    # Other subclasses, such as quantised weights, support only a few operations.
    is_plain = type(_local_shard(tensor)) in (Tensor, nn.Parameter)
    return is_plain and tensor.dtype in _INEXACT and not tensor.is_meta


def _local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _stored_values(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout is torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()
