"""Encodes columns of scalars as events, byte for byte as protobuf would.

Events with the same tags differ only in their numbers. So protobuf encodes the tags once, and
`struct` puts the numbers between them, which is several times faster than filling in a message.
"""
# mypy: disable-error-code="import-untyped"

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, repeat

from tensorboard.compat.proto.summary_pb2 import Summary

# The keys of an event's fields in protobuf's wire format.
_WALL_TIME, _STEP, _SUMMARY = b"\x09", b"\x10", b"\x2a"
_FLOAT_SIZE = 4
_pack_time = struct.Struct("<cd").pack
_STEP_STARTS = [_STEP + bytes([0x80 | low_bits]) for low_bits in range(0x80)]


def scalar_events(
    tags: tuple[str, ...],
    steps: Iterable[int],
    times: Iterable[float],
    columns: Iterable[Iterable[float]],
) -> Iterator[bytes]:
    """An event for each step, with a value from each tag's column."""
    layout, between = _summary_layout(tags)
    # `struct` refuses a number that is too large for float32. `array` makes it infinite.
    singles = map(array, repeat("f"), columns)
    summaries = map(layout.pack, *chain(*zip(map(repeat, between), singles, strict=True)))
    time_fields = map(_pack_time, repeat(_WALL_TIME), times)
    return map(b"".join, zip(time_fields, _step_fields(steps), summaries, strict=True))


@lru_cache(maxsize=64)
def _summary_layout(tags: tuple[str, ...]) -> tuple[struct.Struct, Sequence[bytes]]:
    """The layout of an event's summary, and the constant bytes before each of its numbers."""
    values = [Summary(value=[{"tag": tag, "simple_value": 0}]).SerializeToString() for tag in tags]
    values[0] = _SUMMARY + _varint(sum(map(len, values))) + values[0]
    between = [value[:-_FLOAT_SIZE] for value in values]
    return struct.Struct("<" + "".join(f"{len(each)}sf" for each in between)), between


def _step_fields(steps: Iterable[int]) -> list[bytes]:
    return [
        _STEP_STARTS[step & 0x7F] + _varint(step >> 7) if step >= 0x80 else _small_step(step)
        for step in steps
    ]


def _small_step(step: int) -> bytes:
    return _STEP + _varint(step % 2**64) if step else b""  # protobuf leaves out a zero


@lru_cache(maxsize=256)
def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([0x80 | number & 0x7F]) + _varint(number >> 7)
    )
