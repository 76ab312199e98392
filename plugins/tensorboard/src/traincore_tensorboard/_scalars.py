"""Encodes columns of scalars as events, byte for byte as protobuf would.

Events with the same tags differ only in their numbers. So protobuf encodes the tags once, and
NumPy writes a whole column of numbers between them.
"""
# mypy: disable-error-code="import-untyped"

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

_TIME_AT, _STEP_AT = 1, 10  # offsets in an event; a byte before each says which field it is
_FLOAT_SIZE = 4
# A step takes a byte for each 7 bits, and a zero is left out.
_FIRST_STEP_OF_SIZE = np.array([1 << bits for bits in range(0, 64, 7)], np.uint64)


def scalar_events(
    tags: tuple[str, ...],
    steps: Sequence[int],
    times: Sequence[float],
    columns: Sequence[Sequence[float]],
) -> Iterator[NDArray[np.uint8]]:
    """An event for each step, as the rows of a matrix. Events of another size start a new one."""
    unsigned, doubles = _array("q", steps).view(np.uint64), _array("d", times)
    with np.errstate(over="ignore", invalid="ignore"):  # what float32 cannot hold is infinite
        singles = [_array("d", column).astype(np.float32) for column in columns]
    summary, from_end = _summary_layout(tags)
    sizes = np.searchsorted(_FIRST_STEP_OF_SIZE, unsigned, side="right")
    for start, end in pairwise([*np.flatnonzero(np.diff(sizes, prepend=-1)), len(steps)]):
        first = Event(wall_time=1, step=steps[start]).SerializeToString() + summary
        events = np.tile(np.frombuffer(first, np.uint8), (end - start, 1))
        _put(events, _TIME_AT, doubles[start:end])
        for index in range(size := sizes[start]):
            has_more = 0x80 if index + 1 < size else 0
            events[:, _STEP_AT + index] = (unsigned[start:end] >> 7 * index) & 0x7F | has_more
        for distance, column in zip(from_end, singles, strict=True):
            _put(events, len(first) - distance, column[start:end])
        yield events


@lru_cache(maxsize=64)
def _summary_layout(tags: tuple[str, ...]) -> tuple[bytes, list[int]]:
    """An event's last field with zeros for numbers, and how far from its end each of them is."""
    values = [{"tag": tag, "simple_value": 0} for tag in tags]
    ends = list(accumulate(Summary(value=[value]).ByteSize() for value in values))
    summary = Event(summary=Summary(value=values)).SerializeToString()
    return summary, [ends[-1] - end + _FLOAT_SIZE for end in ends]


def _array(kind: str, numbers: Sequence[float]) -> NDArray[Any]:
    """Three times as fast as `np.array`."""
    return np.frombuffer(struct.Struct(f"{len(numbers)}{kind}").pack(*numbers), kind)


def _put(rows: NDArray[np.uint8], offset: int, numbers: NDArray[Any]) -> None:
    place = rows[:, offset : offset + numbers.itemsize]
    place.view(numbers.dtype.newbyteorder("<"))[:, 0] = numbers
