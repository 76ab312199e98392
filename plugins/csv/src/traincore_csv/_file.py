"""metrics.csv on disk. Rows are appended whole, and any other change replaces it atomically."""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from traincore import Record, RecordBatch, replace_atomically
from traincore_csv._file_state import CHUNK_SIZE, CsvFileState
from traincore_csv._formatter import CsvFormatter


class CsvFile:
    """Appends to and rewrites the file, and keeps `state` equal to what it wrote."""

    def __init__(self, path: Path, state: CsvFileState) -> None:
        self.path = path
        self.state = state
        self._formatter = CsvFormatter(state.columns)
        self._stat: tuple[int, ...] | None = None

    def append(self, records: RecordBatch) -> None:
        """Add all of these rows or, on an error, none."""
        data = self._formatter.rows(records)
        try:
            with self.path.open("ab") as file:
                file.write(data)
        except OSError:
            with suppress(OSError):
                os.truncate(self.path, self.state.size)
            raise
        size, crc = self.state.size + len(data), zlib.crc32(data, self.state.crc)
        self.state = replace(self.state, last=records[-1].number, size=size, crc=crc)
        self._stat = self._current_stat()

    def rewrite(self, columns: dict[str, int], last: int) -> None:
        """Keep the rows up to number `last`, with empty columns added or dropped at the right."""
        formatter = CsvFormatter(columns)
        added = len(columns) - len(self.state.columns)
        old_end, new_end = b"," * -added + b"\n", b"," * added + b"\n"
        chunks = self._rows(last, chunk_size=CHUNK_SIZE // max(added // 16, 1))
        size = crc = 0
        with replace_atomically(self.path) as partial, partial.open("wb") as file:
            for data in chain([formatter.header()], (c.replace(old_end, new_end) for c in chunks)):
                size, crc = size + file.write(data), zlib.crc32(data, crc)
        self.state = replace(self.state, last=last, size=size, crc=crc, columns=dict(columns))
        self._formatter, self._stat = formatter, self._current_stat()

    def ends_with(self, record: Record) -> bool:
        with suppress(KeyError), self.path.open("rb") as file:
            ending = b"\n" + self._formatter.rows(RecordBatch.of([record]))
            file.seek(max(self.state.size - len(ending), 0))
            return file.read() == ending
        return False

    def is_intact(self, *, thorough: bool) -> bool:
        """Whether the file is unchanged. Unless `thorough`, an unchanged `stat` is enough."""
        stat = self._current_stat()
        if stat is None:
            return False
        if thorough or stat != self._stat:
            with self.path.open("rb") as file:
                if not self.state.is_prefix_of(file) or file.read(1):
                    return False
            self._stat = stat
        return True

    def _current_stat(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _rows(self, count: int, chunk_size: int) -> Iterator[bytes]:
        """The first rows, in chunks of whole lines."""
        if not count:
            return
        with self.path.open("rb") as file:
            file.readline()
            while count > 0 and (chunk := file.read(chunk_size) + file.readline()):
                count -= chunk.count(b"\n")
                yield chunk if count > 0 else chunk.rsplit(b"\n", 1 - count)[0] + b"\n"
