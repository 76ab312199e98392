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
        if hasattr(gradient, "full_tensor"):  # norms on different meshes cannot be added
            whole: Tensor = _norm(gradient.detach()).full_tensor()  # type: ignore[attr-defined]
            return whole
        values = _stored_values(gradient)
        return _norm(values) if values.dtype in _HALVES else values

    return nn.utils.get_total_norm([part(gradient) for gradient in gradients])


def local_square(parameter: Any) -> Tensor:
    """The squared norm of this rank's part of the gradient, which is split as the parameter is."""
    gradient = parameter.grad.detach()
    # Sequence parallelism leaves each rank one term of some gradients, for the update to add.
    if hasattr(gradient, "device_mesh") and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    square = _norm(_stored_values(local_shard(gradient))).double().square()
    # Replicas may drift apart by rounding, so they are known by their placement and not as copies.
    return square / _replicas(parameter)


def histogram(tensor: Tensor, scale: Tensor | None = None) -> traincore.Histogram:
    """A large tensor is sampled at even intervals, so that a whole model fits a sink's queue."""
    values = _stored_values(local_shard(tensor)).flatten()
    size = values.numel()
    # A stride that shares a factor with the shape would sample only some of the columns.
    stride = next(n for n in count(size // _HISTOGRAM_SAMPLE + 1) if math.gcd(n, size) == 1)
    values = values[::stride].abs() if values.is_complex() else values[::stride]
    return traincore.Histogram(values if scale is None else values / scale.to(values.device))


def is_finite(tensor: Tensor) -> bool:
    """Waits for the device. The sum is tried first, because it is quick and needs no memory."""
    values = _stored_values(local_shard(tensor))
    return bool(values.sum().isfinite() or values.isfinite().all())


def _norm(values: Tensor) -> Tensor:
    is_half = values.dtype in _HALVES  # a norm in half precision overflows or is too coarse
    result: Tensor = torch.linalg.vector_norm(values, dtype=torch.float32 if is_half else None)
    return result


def _replicas(tensor: Any) -> int:
    placements = enumerate(getattr(tensor, "placements", ()))
    return math.prod(tensor.device_mesh.size(i) for i, each in placements if each.is_replicate())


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
    is_plain = type(local_shard(tensor)) in (Tensor, nn.Parameter)
    return is_plain and tensor.dtype in _INEXACT and not tensor.is_meta


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _stored_values(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout is torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()
