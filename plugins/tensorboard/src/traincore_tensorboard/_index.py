"""An index of the event files, which lets a resume compare only their end with the history.

About once a MiB, it stores an offset, the checksum of all bytes before it, and a record's number.
Verifying a checksum is almost free, whereas comparing an event with its record takes 15
microseconds. Losing the index only makes a resume slower.
"""

import struct
import sys
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SPACING = 1 << 20
_CHUNK = 1 << 20
_FIELDS = struct.Struct("<QIQ")


class IndexEntry(NamedTuple):
    """A position in the event files at which a step begins."""

    offset: int = 0
    """The offset in the concatenation of all event files."""
    crc: int = 0
    """The CRC-32 of all bytes before the offset."""
    number: int = 1
    """The number of the first record after the offset."""

    def locate(self, paths: Sequence[Path]) -> tuple[int, int]:
        """The position of its file in `paths`, and its offset within that file."""
        offset = self.offset
        for index, path in enumerate(paths):
            if offset < (size := path.stat().st_size):
                return index, offset
            offset -= size
        return len(paths), 0


def valid_entries(file: Path, paths: Sequence[Path], until: int) -> list[IndexEntry]:
    """An entry for offset 0, then the stored ones up to record `until` whose checksums match."""
    valid = [IndexEntry()]
    with suppress(FileNotFoundError):
        data = file.read_bytes()
        for fields in _FIELDS.iter_unpack(data[: len(data) - len(data) % _FIELDS.size]):
            entry = IndexEntry(*fields)
            if entry.number > until:
                break
            if _continue_checksum(paths, valid[-1], entry.offset) != (entry.offset, entry.crc):
                break
            valid.append(entry)
    return valid


class IndexWriter:
    """Checksums what is appended to the event files, and adds an entry every `SPACING` bytes."""

    def __init__(self, file: Path, paths: Sequence[Path], kept: Sequence[IndexEntry]) -> None:
        self._file = file
        self._latest = kept[-1]
        self._offset, self._crc = _continue_checksum(paths, self._latest, sys.maxsize)
        file.write_bytes(b"".join(_FIELDS.pack(*entry) for entry in kept[1:]))

    def begin_step(self, number: int) -> None:
        if self._offset >= self._latest.offset + SPACING:
            self._latest = IndexEntry(self._offset, self._crc, number)
            with suppress(OSError), self._file.open("ab") as file:
                file.write(_FIELDS.pack(*self._latest))

    def add(self, data: bytes) -> None:
        self._offset, self._crc = self._offset + len(data), zlib.crc32(data, self._crc)


def _continue_checksum(paths: Sequence[Path], start: IndexEntry, end: int) -> tuple[int, int]:
    """Read from `start` to `end` or to the files' end. Return that offset and its checksum."""
    offset, crc = start.offset, start.crc
    index, skipped = start.locate(paths)
    for path in paths[index:]:
        with path.open("rb") as file:
            file.seek(skipped)
            while offset < end and (chunk := file.read(min(end - offset, _CHUNK))):
                offset, crc = offset + len(chunk), zlib.crc32(chunk, crc)
        if offset >= end:
            break
        skipped = 0
    return offset, crc
