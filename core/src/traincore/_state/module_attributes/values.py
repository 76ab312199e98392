"""The value of one attribute of a module: noticing a change, copying it, and putting it back.

An attribute may hold anything, so only its exact type is asked before it is known to be plain.
"""

import math
import weakref
from collections import deque
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch

from traincore._compat.modules import write_count
from traincore._state.comparison import is_same, sample_of
from traincore._state.plain_values import CONTAINER_TYPES, SCALAR_TYPES, stored_size

SMALL = 16 * 1024
"""The most bytes of a value that is copied in order to notice its changes."""
ABSENT = object()
ARRAY_TYPES = (torch.Tensor, np.ndarray)
_TRACE_ELEMENTS = 256


class Observed:
    """A value that can change in place, as it was at one time."""

    def __init__(self, value: Any) -> None:
        self.shape = shape_of(value)
        self.copy = copy_of(value) if _is_small(value) else ABSENT
        self.trace = _trace(value) if self.copy is ABSENT else None
        # A large tensor must not be kept alive.
        self._object = weakref.ref(value) if type(value) in ARRAY_TYPES else lambda: value

    def is_of(self, value: Any) -> bool:
        return value is not None and self._object() is value

    def equals(self, value: Any) -> bool:
        if self.copy is ABSENT:
            return self.is_of(value) and is_same(self.trace, _trace(value))
        return stored_size(value, 4 * SMALL) < math.inf and is_same(self.copy, value)


def observe(value: Any) -> Any:
    """An `Observed`, or the value itself if only its replacement can be noticed."""
    if (kind := type(value)) in (tuple, torch.Size) and SCALAR_TYPES.issuperset(map(type, value)):
        return value
    return Observed(value) if kind in CONTAINER_TYPES or kind in ARRAY_TYPES else value


def shows_changes_in_place(observed: Any) -> bool:
    """False also for a container of other objects, such as those that FSDP2 gives each layer."""
    return type(observed) is Observed and not (observed.copy is ABSENT and observed.trace is None)


def is_unchanged(observed: Any, now: Any) -> bool:
    if type(observed) is Observed:
        return observed.equals(now)
    if observed is now or type(observed) is not type(now):
        return observed is now
    return _is_small(observed) and _is_small(now) and is_same(observed, now)


def is_same_object(observed: Any, now: Any) -> bool:
    return type(observed) is Observed and observed.is_of(now)


def earlier_value(observed: Any) -> Any:
    """The plain value that was observed, or `ABSENT` if it is not known."""
    value = observed.copy if type(observed) is Observed else observed
    return value if _is_small(value) or issubclass(type(value), Enum) else ABSENT


def shape_of(value: Any) -> tuple[int, ...] | None:
    is_nested = type(value) is torch.Tensor and value.is_nested
    return tuple(value.shape) if type(value) in ARRAY_TYPES and not is_nested else None


def copy_of(value: Any) -> Any:
    """A copy of a plain value. A view gets memory of its own size."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad and value.is_leaf)
    if isinstance(value, dict):
        return type(value)({key: copy_of(item) for key, item in value.items()})
    if isinstance(value, deque):
        return deque(map(copy_of, value), value.maxlen)
    if type(value) in CONTAINER_TYPES:
        return type(value)(map(copy_of, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def merged(live: Any, saved: Any, *, in_place: bool) -> Any:
    """What should stand where `live` does. The parts of it that are right already are kept."""
    if type(live) is not type(saved):
        return saved
    if type(saved) in ARRAY_TYPES:
        return _merged_array(live, saved, in_place)
    if isinstance(saved, dict):
        saved = type(saved)({k: merged(live.get(k), v, in_place=False) for k, v in saved.items()})
    elif type(saved) in (list, tuple) and len(live) == len(saved):
        saved = type(saved)(merged(*each, in_place=False) for each in zip(live, saved, strict=True))
    if not in_place or not hasattr(live, "clear"):
        return saved
    live.clear()
    (live.extend if hasattr(live, "extend") else live.update)(saved)
    return live


def _merged_array(live: Any, saved: Any, in_place: bool) -> Any:
    if stored_size(live) == math.inf or (live.shape, live.dtype) != (saved.shape, saved.dtype):
        return saved
    is_trained = isinstance(live, torch.Tensor) and live.requires_grad and live.is_leaf
    if in_place or is_trained:
        with suppress(RuntimeError, ValueError), torch.no_grad():  # it may be read-only
            live[...] = saved
            return live
    return live if _is_small(live) and is_same(saved, live) else saved


def _is_small(value: Any) -> bool:
    return stored_size(value, SMALL) < math.inf


def _trace(value: Any) -> tuple[int, Any] | None:
    """For a large array, something small that nearly any change in place alters."""
    if type(value) not in ARRAY_TYPES or stored_size(value) == math.inf:
        return None
    writes = write_count(value) if isinstance(value, torch.Tensor) else 0
    return writes, copy_of(sample_of(value, _TRACE_ELEMENTS))
