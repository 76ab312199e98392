"""The binary format of a journal file: after the first line, frames with a checksum each.

A frame holds a batch of consecutive records. docs/run-folder.md describes the format.
"""

import os
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, TypeVar

from traincore._history.rows import pack
from traincore._types.batches import RecordBatch

MAX_PAYLOAD = 1 << 28
PARSE_ERRORS = (ValueError, TypeError, LookupError, RecursionError, struct.error)
_MAGIC = b"\xf7TCJ"
_FIELDS = struct.Struct("<QIII")  # first record's number, records, payload's size and CRC-32
_UINT32 = struct.Struct("<I")
_HEADER = struct.Struct("<4sQIIII")  # the magic, the fields and their CRC-32
_HEADER_SIZE = _HEADER.size
_SEARCH_CHUNK = 1 << 16

T = TypeVar("T")
Parser = Callable[[bytes, range, range], T]
"""Takes a payload, its records' numbers and the wanted ones. Raises if the payload is not valid."""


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


def read_sound(file: BinaryIO, first: int, last: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield each frame's first number, count and payload, from the file's position on.

    It stops at the first frame that is not sound, not next, or not wholly within `last`. So it
    never seeks, and takes a fifth of the time of `scan` and `decode`, which cope with anything.
    """
    left = os.fstat(file.fileno()).st_size - file.tell()
    while len(header := file.read(_HEADER_SIZE)) == _HEADER_SIZE:
        magic, number, records, size, crc, own_crc = _HEADER.unpack(header)
        left -= _HEADER_SIZE + size
        if magic != _MAGIC or zlib.crc32(header[4:-4]) != own_crc or left < 0:
            return
        if number != first or not 0 < records <= last - first + 1 or size > MAX_PAYLOAD:
            return
        if zlib.crc32(payload := file.read(size)) != crc:
            return
        yield first, records, payload
        first += records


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


def missing_bytes(file: BinaryIO) -> int:
    """How many bytes the last frame lacks, if a kill tore it."""
    start = skip_to(file, sys.maxsize)
    end = max((frame.end for frame in scan(file, start)), default=start)
    return max(end - file.seek(0, os.SEEK_END), 0)


def decode(file: BinaryIO, frame: FrameHeader, after: int, last: int, parse: Parser[T]) -> T | None:
    """A frame's records above `after` and up to `last`, or None if it is torn or damaged."""
    file.seek(frame.offset)
    payload = file.read(min(frame.size, MAX_PAYLOAD))
    if len(payload) != frame.size or zlib.crc32(payload) != frame.crc:
        return None
    numbers = range(frame.first, frame.first + frame.records)
    wanted = range(max(numbers.start, after + 1), min(numbers.stop, last + 1))
    try:
        return parse(payload, numbers, wanted)
    except PARSE_ERRORS:
        return None
