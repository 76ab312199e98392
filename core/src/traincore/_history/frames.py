"""The binary format of a journal file: after the first line, frames with a checksum each.

A frame holds a batch of consecutive records. docs/run-folder.md describes the format. Rows are
packed with `struct` and not as JSON, because formatting floats is most of the cost of text.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import BinaryIO, NamedTuple

from traincore._types.records import Record

MAX_PAYLOAD = 1 << 28
_MAGIC = b"\xf7TCJ"
_FIELDS = struct.Struct("<QIII")  # first record's number, records, payload's size and CRC-32
_UINT32 = struct.Struct("<I")
_HEADER_SIZE = len(_MAGIC) + _FIELDS.size + _UINT32.size
_ROW = "<Iqqd"  # the index of the row's shape (phase, names, types), step, epoch, time
_SEARCH_CHUNK = 1 << 16


class FrameHeader(NamedTuple):
    """The header of one frame."""

    first: int
    """The number of its first record."""
    records: int
    """How many records it holds."""
    size: int
    crc: int
    offset: int
    """Where its payload starts."""

    @property
    def end(self) -> int:
        return self.offset + self.size


def encode(records: Sequence[Record]) -> bytes:
    """One frame for records with consecutive numbers and no media."""
    shapes: list[tuple[str, list[str], str]] = []
    packers: dict[tuple[object, ...], tuple[int, struct.Struct]] = {}
    rows = []
    for record in records:
        values = record.values.values()
        key = (record.phase, *record.values, *map(type, values))
        if (known := packers.get(key)) is None:
            kinds = "".join("q" if type(value) is int else "d" for value in values)
            known = packers[key] = len(shapes), struct.Struct(_ROW + kinds)
            shapes.append((record.phase, list(record.values), kinds))
        rows.append(known[1].pack(known[0], record.step, record.epoch, record.time, *values))
    payload = b"".join([json.dumps(shapes).encode(), b"\n", *rows])
    fields = _FIELDS.pack(records[0].number, len(records), len(payload), zlib.crc32(payload))
    return b"".join([_MAGIC, fields, _UINT32.pack(zlib.crc32(fields)), payload])


def scan(file: BinaryIO, offset: int) -> Iterator[FrameHeader]:
    """Yield the frames from an offset on, skipping any bytes that are not a valid header."""
    while True:
        file.seek(offset)
        header = file.read(_HEADER_SIZE)
        if len(header) < _HEADER_SIZE:
            return
        fields = header[len(_MAGIC) : -_UINT32.size]
        if header.startswith(_MAGIC) and header.endswith(_UINT32.pack(zlib.crc32(fields))):
            first, records, size, crc = _FIELDS.unpack(fields)
            frame = FrameHeader(first, records, size, crc, offset + _HEADER_SIZE)
            yield frame
            offset = frame.end
        else:
            file.seek(offset + 1)
            chunk = file.read(_SEARCH_CHUNK + len(_MAGIC))
            found = chunk.find(_MAGIC)
            offset += 1 + (found if found >= 0 else _SEARCH_CHUNK)


def skip_to(file: BinaryIO, number: int) -> int:
    """Bisect for an offset shortly before the frame that holds this record.

    A scan from the start would be slow, because a week of training makes 600,000 frames.
    """
    offset, end = 0, file.seek(0, os.SEEK_END)
    while end - offset > _SEARCH_CHUNK:
        middle = (offset + end) // 2
        frame = next(scan(file, middle), None)
        if frame is not None and frame.first + frame.records <= number:
            offset = frame.end
        else:
            end = middle
    return offset


def decode(file: BinaryIO, frame: FrameHeader, skip_train: bool = False) -> list[Record] | None:
    """A frame's records, or None if it is torn or damaged."""
    file.seek(frame.offset)
    payload = file.read(min(frame.size, MAX_PAYLOAD))
    if len(payload) != frame.size or zlib.crc32(payload) != frame.crc:
        return None
    try:
        return _rows(payload, frame, skip_train)
    except (ValueError, TypeError, LookupError, RecursionError, struct.error):
        return None


def _rows(payload: bytes, frame: FrameHeader, skip_train: bool) -> list[Record]:
    offset = payload.index(b"\n") + 1
    shapes = []
    for phase, names, kinds in json.loads(payload[:offset]):
        if set(kinds) - {"q", "d"}:
            raise ValueError(kinds)
        shapes.append((phase, names, struct.Struct(_ROW + kinds)))
    records: list[Record] = []
    if skip_train and all(phase == "train" for phase, _, _ in shapes):
        return records
    for number in range(frame.first, frame.first + frame.records):
        phase, names, row = shapes[_UINT32.unpack_from(payload, offset)[0]]
        if not (skip_train and phase == "train"):
            _, step, epoch, time, *values = row.unpack_from(payload, offset)
            by_name = MappingProxyType(dict(zip(names, values, strict=True)))
            records.append(Record(number, step, epoch, time, phase, by_name))
        offset += row.size
    return records
