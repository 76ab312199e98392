"""The binary format of a journal file: after the first line, frames with a checksum each.

A frame holds a batch of consecutive records. docs/run-folder.md describes the format.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from traincore._history.rows import PackedRows, pack, unpack
from traincore._types.batches import RecordBatch

MAX_PAYLOAD = 1 << 28
_MAGIC = b"\xf7TCJ"
_FIELDS = struct.Struct("<QIII")  # first record's number, records, payload's size and CRC-32
_UINT32 = struct.Struct("<I")
_HEADER_SIZE = len(_MAGIC) + _FIELDS.size + _UINT32.size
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


def encode(batch: RecordBatch) -> bytes:
    """One frame for records with consecutive numbers. Their media are left out."""
    payload = pack(batch)
    fields = _FIELDS.pack(batch.groups[0].numbers[0], len(batch), len(payload), zlib.crc32(payload))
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


def decode(
    file: BinaryIO, frame: FrameHeader, after: int, last: int, skip_train: bool
) -> PackedRows | None:
    """A frame's records above `after` and up to `last`, or None if it is torn or damaged."""
    file.seek(frame.offset)
    payload = file.read(min(frame.size, MAX_PAYLOAD))
    if len(payload) != frame.size or zlib.crc32(payload) != frame.crc:
        return None
    numbers = range(frame.first, frame.first + frame.records)
    wanted = range(max(numbers.start, after + 1), min(numbers.stop, last + 1))
    try:
        return unpack(payload, numbers, wanted, skip_train)
    except (ValueError, TypeError, LookupError, RecursionError, struct.error):
        return None
