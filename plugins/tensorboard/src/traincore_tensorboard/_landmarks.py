"""Places up to which the event files are known to be right, so that a resume starts near their end.

Comparing every event with the history costs 15 microseconds each, which training would lose at
every resume. A checksum costs next to nothing. Losing the landmarks only makes a resume slower.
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


class Landmark(NamedTuple):
    offset: int = 0
    """In the event files, laid end to end."""
    crc: int = 0
    """Of all that comes before."""
    number: int = 1
    """Of the record that comes next, which begins a step."""

    def place_in(self, paths: Sequence[Path]) -> tuple[int, int]:
        """The index of its file, and its offset there."""
        offset = self.offset
        for index, path in enumerate(paths):
            if offset < (size := path.stat().st_size):
                return index, offset
            offset -= size
        return len(paths), 0


def intact_landmarks(file: Path, paths: Sequence[Path], until: int) -> list[Landmark]:
    """The files' start, and each landmark up to that record before which no byte has changed."""
    intact = [Landmark()]
    with suppress(FileNotFoundError):
        data = file.read_bytes()
        for fields in _FIELDS.iter_unpack(data[: len(data) - len(data) % _FIELDS.size]):
            landmark = Landmark(*fields)
            if landmark.number > until:
                break
            if _read_on(paths, intact[-1], landmark.offset) != (landmark.offset, landmark.crc):
                break
            intact.append(landmark)
    return intact


class Trail:
    """Follows what is appended to the event files, and leaves a landmark now and then."""

    def __init__(self, file: Path, paths: Sequence[Path], kept: Sequence[Landmark]) -> None:
        self._file = file
        self._latest = kept[-1]
        self._offset, self._crc = _read_on(paths, self._latest, sys.maxsize)
        file.write_bytes(b"".join(_FIELDS.pack(*landmark) for landmark in kept[1:]))

    def begin_step(self, number: int) -> None:
        if self._offset >= self._latest.offset + SPACING:
            self._latest = Landmark(self._offset, self._crc, number)
            with suppress(OSError), self._file.open("ab") as file:
                file.write(_FIELDS.pack(*self._latest))

    def add(self, data: bytes) -> None:
        self._offset, self._crc = self._offset + len(data), zlib.crc32(data, self._crc)


def _read_on(paths: Sequence[Path], start: Landmark, end: int) -> tuple[int, int]:
    """The offset that was reached, and the checksum up to there."""
    offset, crc = start.offset, start.crc
    index, skipped = start.place_in(paths)
    for path in paths[index:]:
        with path.open("rb") as file:
            file.seek(skipped)
            while offset < end and (chunk := file.read(min(end - offset, _CHUNK))):
                offset, crc = offset + len(chunk), zlib.crc32(chunk, crc)
        if offset >= end:
            break
        skipped = 0
    return offset, crc
