"""The sink, which keeps metrics.csv equal to the history.

The file's bytes depend on the records alone, not on how they were batched or how often the run
was killed. Whatever the file lacks is still in the journal, so nothing is held in memory.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from traincore import Record, SinkInfo, hookimpl
from traincore_csv._edits import continues, keep_aside, shows_history
from traincore_csv._file import CsvFile
from traincore_csv._layout import new_columns
from traincore_csv._receipt import Receipt

# A new column means copying the file. Once that is large, each copy is followed by a pause of ten
# times its length, so that names that appear one by one share copies and the cost stays linear.
_LARGE = 1 << 20
_PAUSE_FACTOR = 10
_BATCH = 2000
_UNRECEIPTED = 1 << 18  # bytes of rows that a resume may have to check against the journal


@dataclass(kw_only=True)
class Csv:
    """Writes the run's history to metrics.csv, a row per record."""

    @hookimpl
    def open_sink(self, info: SinkInfo) -> int:
        self._info = info
        self._receipt_path = info.folder / "receipt.json"
        path = info.run_folder / "metrics.csv"
        self._file = CsvFile(path, replace(self._inspect(path), attempt=info.attempt))
        self._cut_back()
        self._columns = dict(self._file.receipt.columns)
        self._taken = self._file.receipt.last
        self._next_copy = 0.0
        self._save_receipt()
        return self._taken

    @hookimpl
    def write_records(self, records: Sequence[Record]) -> None:
        self._columns |= new_columns(records, self._columns)
        self._update(records)
        self._taken = records[-1].number

    @hookimpl
    def flush_sink(self) -> None:
        self._update()
        if self._file.receipt.size > self._receipted + _UNRECEIPTED:
            self._save_receipt()

    @hookimpl
    def close_sink(self) -> None:
        self._update(closing=True)
        self._save_receipt()

    def _inspect(self, path: Path) -> Receipt:
        """Say which part of the file can be reused, after setting it aside if a user changed it."""
        folder, attempt = self._info.run_folder, self._info.attempt
        receipt = Receipt.load(self._receipt_path)
        if path.exists():
            with path.open("rb") as file:
                if receipt and receipt.covers(file):
                    if continues(file, folder, receipt):
                        return receipt
                    ours = False
                else:
                    writers = [receipt.attempt] if receipt else range(attempt, 0, -1)
                    ours = any(shows_history(file, folder, writer) for writer in writers)
            if not ours:
                keep_aside(path)
        return Receipt(attempt=attempt)

    def _cut_back(self) -> None:
        """Drop the superseded rows, and the columns that only they had."""
        found = self._file.receipt
        last = min(found.last, self._info.cut)
        self._file.rewrite({name: n for name, n in found.columns.items() if n <= last}, last)
        # A row holds its record's time, so if the last is the history's, all before it are too.
        if last and not any(map(self._file.ends_with, self._info.history(last - 1, last))):
            self._file.rewrite({}, 0)

    def _update(self, records: Sequence[Record] = (), *, closing: bool = False) -> None:
        file = self._file
        widening = len(self._columns) > len(file.receipt.columns)
        started = time.monotonic()
        if widening and not closing and file.receipt.size > _LARGE and started < self._next_copy:
            return
        if not file.is_intact(thorough=widening or closing):
            if file.path.exists():
                keep_aside(file.path)
            file.rewrite(self._columns, 0)
            self._save_receipt()
        elif widening:
            file.rewrite(self._columns, file.receipt.last)
            self._next_copy = time.monotonic() + _PAUSE_FACTOR * (time.monotonic() - started)
            self._save_receipt()

        last = file.receipt.last
        missed = self._info.history(last, self._taken) if last < self._taken else ()
        unwritten = chain(missed, (record for record in records if record.number > last))
        while batch := list(islice(unwritten, _BATCH)):
            file.append(batch)

    def _save_receipt(self) -> None:
        self._file.receipt.save(self._receipt_path)
        self._receipted = self._file.receipt.size
