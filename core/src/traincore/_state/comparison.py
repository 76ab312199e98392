"""Where two trees of plain values and tensors differ, found without copying either."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from traincore._compat.subclasses import TensorParts
from traincore._state.plain_values import SCALAR_TYPES

_SAMPLE = 16384  # of a larger tensor, about this many evenly spaced elements are compared
_RUNS = 16
_SEQUENCES = (list, tuple, deque)

Path = tuple[Any, ...]


class Difference(NamedTuple):
    """One place where the second tree is not as the first. `found` is what it has there."""

    path: Path
    kind: Literal["value", "dtype", "missing", "extra"]
    found: Any = None


def is_same(first: Any, second: Any) -> bool:
    """Whether the values are equal, whatever their dtypes and devices."""
    return all(each.kind == "dtype" for each in differences(first, second))


def differences(first: Any, second: Any, path: Path = ()) -> Iterator[Difference]:
    """NaN equals NaN, and a list equals a tuple of the same items."""
    if first is second:
        return
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        if not _tensors_equal(first, second):
            yield Difference(path, "value", second)
        elif first.dtype != second.dtype:
            yield Difference(path, "dtype", second)
    elif isinstance(first, Mapping) and isinstance(second, Mapping):
        for key, value in first.items():
            if key in second:
                yield from differences(value, second[key], (*path, key))
            else:
                yield Difference((*path, key), "missing")
        yield from (Difference((*path, key), "extra") for key in second if key not in first)
    elif isinstance(first, _SEQUENCES) and isinstance(second, _SEQUENCES):
        if len(first) != len(second):
            yield Difference(path, "value", second)
        elif not _are_equal_scalars(first, second):
            for index, pair in enumerate(zip(first, second, strict=True)):
                yield from differences(*pair, (*path, index))
    elif not _leaves_equal(first, second):
        yield Difference(path, "value", second)
    elif isinstance(first, np.ndarray) and first.dtype != getattr(second, "dtype", first.dtype):
        yield Difference(path, "dtype", second)


def sample_of(array: Any, count: int = _SAMPLE) -> Any:
    """A view of at most `count` evenly spaced elements of a tensor or an array."""
    shape = array.shape
    if math.prod(shape) <= count:
        return array
    steps, left = [1] * len(shape), float(count)
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        taken = min(shape[axis], max(1, int(left ** (1 / (len(shape) - done)))))
        steps[axis], left = math.ceil(shape[axis] / taken), left / taken
    return array[tuple(slice(None, None, step) for step in steps)]


def _runs_of(tensor: torch.Tensor) -> torch.Tensor:
    """As large a sample of a contiguous tensor, in a few runs, which touch far fewer pages."""
    if tensor.numel() <= _SAMPLE:
        return tensor
    length = _SAMPLE // _RUNS
    return tensor.view(-1).unfold(0, length, (tensor.numel() - length) // (_RUNS - 1))


def _are_equal_scalars(first: Any, second: Any) -> bool:
    """Compares a long list of numbers at C speed."""
    return {*map(type, first), *map(type, second)} <= SCALAR_TYPES and bool(first == second)


def _leaves_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return False
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        first, second = np.asarray(first), np.asarray(second)
        if first.shape != second.shape:
            return False
        first, second = sample_of(first), sample_of(second)
        if first.dtype == second.dtype:
            return bool(first.tobytes() == second.tobytes())
        return np.array_equal(first, second)
    if type(first) is type(second) and hasattr(first, "__dict__") and first != second:
        return is_same(vars(first), vars(second)) if vars(first) else False  # such as a Namespace
    return bool(first == second or (first != first and second != second))


def _parts_equal(first: TensorParts, second: TensorParts) -> bool:
    """Ignores an attribute that only one has, such as a cache."""
    if first.cls is not second.cls:
        return False
    shared = first.attributes.keys() & second.attributes.keys()
    return all(is_same(first.attributes[key], second.attributes[key]) for key in shared) and (
        first.data.is_meta or _tensors_equal(first.data, second.data)
    )


def _tensors_equal(first: Any, second: Any) -> bool:
    """Compares in the dtype of the second, so that a cast alone makes no difference."""
    if first.shape != second.shape:
        return False
    if hasattr(first, "to_local") or hasattr(second, "to_local"):
        if getattr(first, "placements", None) != getattr(second, "placements", None):
            return True  # comparing them would take a collective operation
        first, second = first.to_local(), second.to_local()
    ours, theirs = TensorParts.of(first), TensorParts.of(second)
    if ours or theirs:
        return ours is not None and theirs is not None and _parts_equal(ours, theirs)
    if first.layout is not torch.strided or second.layout is not torch.strided:
        first, second = (each.detach().to_sparse_coo().coalesce() for each in (first, second))
        return _tensors_equal(first.indices(), second.indices()) and _tensors_equal(
            first.values(), second.values()
        )
    sample = _runs_of if first.is_contiguous() and second.is_contiguous() else sample_of
    first, second = sample(first), sample(second)
    if first.is_complex() and not second.is_complex():
        second = second.to(first.dtype)  # the other way would drop the imaginary parts
    if first.dtype != second.dtype or first.device != second.device:
        first, second = first.to("cpu", second.dtype), second.cpu()
    return torch.equal(first, second) or bool(
        ((first == second) | ((first != first) & (second != second))).all()
    )
