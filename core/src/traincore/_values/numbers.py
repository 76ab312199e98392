"""Taking a logged value as of the call, without waiting for its device."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from traincore._compat.cuda import CudaCopy
from traincore._types.batches import has_one_type
from traincore._types.errors import LogError

MAX_NAME_LENGTH = 256
MAX_NAMES = 10_000
INT64 = range(-(2**63), 2**63)


class Deferred:
    """A number on its way from a CUDA device. Only `get` waits for it."""

    __slots__ = ("_copy",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = CudaCopy(tensor)

    def has_arrived(self) -> bool:
        return self._copy.is_done()

    def get(self) -> float:
        self._copy.synchronize()
        return plain_number(self._copy.tensor.item())


Value = float | Deferred


def resolve(value: Value) -> float:
    return value.get() if isinstance(value, Deferred) else value


def has_deferred(values: Sequence[object]) -> bool:
    return not has_one_type(values, float) and Deferred in set(map(type, values))


def resolve_all(numbers: Any) -> dict[str, float]:
    """The mapping itself if nothing in it is deferred."""
    plain: dict[str, float] = numbers
    if Deferred in map(type, numbers.values()):
        plain = {name: resolve(value) for name, value in numbers.items()}
    return plain


def take_number(name: str, value: Any) -> Value:
    """Return a plain `int` or `float`, or a `Deferred`; or raise `LogError`."""
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex() and not value.is_meta:
            if hasattr(value, "full_tensor"):  # a DTensor may hold only this rank's share
                value = value.full_tensor()
            # Other accelerators are read here: Metal can abort if two threads run operations.
            return Deferred(value) if value.is_cuda else plain_number(value.item())
    elif isinstance(value, np.ndarray | np.generic):
        if value.size == 1 and value.dtype.kind in "biuf":
            return plain_number(value.item())
    elif isinstance(value, numbers.Real):
        try:
            return plain_number(value)
        except OverflowError:
            raise LogError(f"Cannot log {name!r}: it is too large for a float.") from None
    raise LogError(f"Cannot log {name!r}: {_explain(value)}")


def take_weight(weight: Any) -> Value:
    number = take_number("weight", weight)
    if not isinstance(number, Deferred) and not 0 <= number < math.inf:
        raise LogError(f"weight is {number}. It must be a finite number, 0 or more.")
    return number


def is_metric_object(value: object) -> bool:
    """Whether it is a torchmetrics metric, or behaves like one."""
    return all(callable(getattr(value, name, None)) for name in ("update", "compute", "reset"))


def check_name(name: object, what: str = "A metric's name") -> None:
    if not isinstance(name, str) or not name:
        raise LogError(f"{what} must be text that is not empty, but it is {name!r}.")
    if len(name) > MAX_NAME_LENGTH:
        raise LogError(f"{what} is over {MAX_NAME_LENGTH} characters: {name[:40]!r}... Shorten it.")
    if any(c == "\0" or "\ud800" <= c <= "\udfff" for c in name):
        raise LogError(f"{what} holds a character that files cannot: {name!r}. Remove it.")


def plain_number(number: Any) -> float:
    """An `int` if the journal can hold it as one, and otherwise a `float`."""
    if type(number) is float or (type(number) is int and number in INT64):
        return number
    if isinstance(number, numbers.Integral) and int(number) in INT64:
        return int(number)
    return float(number)


def _explain(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        if math.prod(value.shape) == 1:
            return f"this {value.dtype} value holds no real number. Convert it to one."
        return (
            f"it has shape {tuple(value.shape)}. Reduce it to one number, as with .mean(), "
            "or wrap it in traincore.Histogram or traincore.Image."
        )
    fixes = {
        str: "Wrap it in traincore.Text.",
        dict: "Flatten it to names such as 'outer/inner'.",
        type(None): "Leave the name out when there is no value.",
    }
    usual = "Log a number, a one-element tensor, a torchmetrics metric or a traincore media type."
    return f"it is a {type(value).__name__}. {fixes.get(type(value), usual)}"
