"""Taking a private copy of a tensor or array, without waiting for a CUDA device."""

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
class Capture:
    """Real numbers in host memory. Their shape and type are known at once, their values later."""

    unfilled: Array
    arrival: Any = None
    """The CUDA event that marks the end of the copy, if it was left running."""

    def values(self) -> Array:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.unfilled


def capture(kind: str, data: Any) -> Capture:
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


def _copy_array(kind: str, data: Any) -> Capture:
    array = np.asarray(data)
    if array.dtype.kind not in "buif":
        raise LogError(
            f"{kind} needs real numbers in a tensor or array, "
            f"but got a {type(data).__name__} of {array.dtype.name}."
        )
    check_size(kind, array.nbytes)
    return Capture(array.copy())


def _copy_tensor(kind: str, tensor: Any) -> Capture:
    torch = sys.modules["torch"]
    if tensor.is_complex():
        raise LogError(f"{kind} needs real numbers, but got {tensor.dtype}. Pass its abs().")
    dtype = tensor.dtype
    if dtype.is_floating_point and dtype not in (torch.float16, torch.float64):
        dtype = torch.float32  # NumPy has no bfloat16 or float8
    check_size(kind, tensor.numel() * dtype.itemsize)
    tensor = tensor.detach().to_dense()
    if not tensor.is_cuda:
        return Capture(tensor.to("cpu", dtype, copy=True).numpy())
    # The copy takes its turn in the stream, so it sees the values as they are at this call.
    pinned = tensor.to(dtype).contiguous().to("cpu", non_blocking=True)
    arrival = torch.cuda.Event(blocking=True)  # or the waiting thread would spin
    arrival.record(torch.cuda.current_stream(tensor.device))
    return Capture(pinned.numpy(), arrival)
