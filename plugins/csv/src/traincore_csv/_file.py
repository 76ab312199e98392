"""metrics.csv on disk. It grows by whole rows, and any other change replaces it in one step."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from traincore import Record
from traincore_csv._layout import Layout
from traincore_csv._receipt import CHUNK, Receipt


class CsvFile:
    def __init__(self, path: Path, receipt: Receipt) -> None:
        self.path = path
        self.receipt = receipt
        self._layout = Layout(receipt.columns)
        self._stamp: tuple[int, ...] | None = None

    def append(self, records: Sequence[Record]) -> None:
        """Add all of these rows or, on an error, none."""
        data = self._layout.rows(records)
        try:
            with self.path.open("ab") as file:
                file.write(data)
        except OSError:
            with suppress(OSError):
                os.truncate(self.path, self.receipt.size)
            raise
        size, crc = self.receipt.size + len(data), zlib.crc32(data, self.receipt.crc)
        self.receipt = replace(self.receipt, last=records[-1].number, size=size, crc=crc)
        self._stamp = self._current_stamp()

    def rewrite(self, columns: dict[str, int], last: int) -> None:
        """Keep the rows up to number `last`, with empty columns added or dropped at the right."""
        layout = Layout(columns)
        added = len(columns) - len(self.receipt.columns)
        old_end, new_end = b"," * -added + b"\n", b"," * added + b"\n"
        chunks = self._rows(last, chunk_size=CHUNK // max(added // 16, 1))
        partial = self.path.with_name(f".{self.path.name}.partial")
        size = crc = 0
        try:
            with partial.open("wb") as file:
                for data in chain([layout.header()], (c.replace(old_end, new_end) for c in chunks)):
                    size, crc = size + file.write(data), zlib.crc32(data, crc)
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
        self.receipt = replace(self.receipt, last=last, size=size, crc=crc, columns=dict(columns))
        self._layout, self._stamp = layout, self._current_stamp()

    def ends_with(self, record: Record) -> bool:
        with suppress(KeyError), self.path.open("rb") as file:
            ending = b"\n" + self._layout.rows([record])
            file.seek(max(self.receipt.size - len(ending), 0))
            return file.read() == ending
        return False

    def is_intact(self, *, thorough: bool) -> bool:
        """Whether it is as it was written. Unless `thorough`, an unchanged time stamp will do."""
        stamp = self._current_stamp()
        if stamp is None:
            return False
        if thorough or stamp != self._stamp:
            with self.path.open("rb") as file:
                if not self.receipt.covers(file) or file.read(1):
                    return False
            self._stamp = stamp
        return True

    def _current_stamp(self) -> tuple[int, ...] | None:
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
