"""Copies a tensor or array to host memory, without waiting for a CUDA device."""

import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from traincore._types.errors import LogError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

MAX_BYTES = 256 * 2**20


def check_size(kind: str, nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise LogError(
            f"This {kind} needs {nbytes:,} bytes, over the limit of {MAX_BYTES // 2**20} MiB "
            "for one value. Log a part or a sample of it."
        )


def is_instance(value: object, module: str, class_name: str) -> bool:
    """`isinstance` with no import: a class that was never loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


@dataclass(frozen=True)
class HostCopy:
    """A copy of a tensor or array in host memory, which may still be in progress."""

    buffer: Array
    """Use it for the shape and the dtype only. Its contents are valid once `values` returns."""
    copy_done: Any = None
    """The `CudaCopy` to wait for, or None if the copy is complete."""

    def values(self) -> Array:
        """Wait for the copy, and return it."""
        if self.copy_done is not None:
            self.copy_done.synchronize()
        return self.buffer


def capture(kind: str, data: Any) -> HostCopy:
    try:
        if _is_tensor(data):
            return _copy_tensor(kind, data)
        if isinstance(data, list | tuple) and data and hasattr(data[0], "nbytes"):
            check_size(kind, len(data) * data[0].nbytes)
            if all(map(_is_tensor, data)):
                return _copy_tensor(kind, sys.modules["torch"].stack([t.detach() for t in data]))
        return _copy_array(kind, data)
    except LogError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise LogError(
            f"{kind} cannot read this {type(data).__name__} ({error}). "
            "Pass a plain tensor or array, or a list of them that are all of one shape."
        ) from error


def _is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def _copy_array(kind: str, data: Any) -> HostCopy:
    array = np.asarray(data)
    if array.dtype.kind not in "buif":
        raise LogError(
            f"{kind} needs real numbers in a tensor or array, "
            f"but got a {type(data).__name__} of {array.dtype.name}."
        )
    check_size(kind, array.nbytes)
    return HostCopy(array.copy())


def _copy_tensor(kind: str, tensor: Any) -> HostCopy:
    torch = sys.modules["torch"]
    if tensor.is_complex():
        raise LogError(f"{kind} needs real numbers, but got {tensor.dtype}. Pass its abs().")
    dtype = tensor.dtype
    if dtype.is_floating_point and dtype not in (torch.float16, torch.float64):
        dtype = torch.float32  # NumPy has no bfloat16 or float8
    check_size(kind, tensor.numel() * dtype.itemsize)
    tensor = tensor.detach().to_dense()
    if not tensor.is_cuda:
        return HostCopy(tensor.to("cpu", dtype, copy=True).numpy())
    from traincore._compat.cuda import CudaCopy  # it imports torch, which media must not need

    copy = CudaCopy(tensor.to(dtype).contiguous())
    return HostCopy(copy.tensor.numpy(), copy)
