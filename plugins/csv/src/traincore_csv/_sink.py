"""The sink, which keeps metrics.csv equal to the history.

The file's bytes depend on the records alone, not on how they were batched or how often the run
was killed. Whatever the file lacks is still in the journal, so nothing is held in memory.
"""

import time
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from traincore import RecordBatch, SinkInfo, by_column, hookimpl
from traincore_csv._edits import has_only_later_rows, is_prefix_of_history, rename_edited
from traincore_csv._file import CsvFile
from traincore_csv._file_state import CsvFileState
from traincore_csv._formatter import in_batches, new_columns

# A new column means copying the file. Once the file is large, the next copy waits ten times as long
# as the last one took. Names that appear one by one then share copies, and the cost stays linear.
_LARGE_FILE = 1 << 20
_PAUSE_FACTOR = 10
_SAVE_STATE_EVERY = 1 << 18  # bytes; a resume checks any later rows against the journal


@dataclass(kw_only=True)
class Csv:
    """Writes the run's history to metrics.csv, a row per record."""

    kept_media_types = ()
    is_local = True

    @hookimpl
    def open_sink(self, info: SinkInfo) -> int:
        self._info = info
        self._state_path = info.folder / "receipt.json"
        path = info.run_folder / "metrics.csv"
        self._file = CsvFile(path, replace(self._check_existing(path), attempt=info.attempt))
        self._drop_superseded()
        self._columns = dict(self._file.state.columns)
        self._last_number = self._file.state.last
        self._next_copy = 0.0
        self._save_state()
        return self._last_number

    @hookimpl
    @by_column
    def write_records(self, records: RecordBatch) -> None:
        self._columns |= new_columns(records, self._columns)
        self._update(records)
        self._last_number = records[-1].number

    @hookimpl
    def flush_sink(self) -> None:
        self._update()
        if self._file.state.size > self._saved_size + _SAVE_STATE_EVERY:
            self._save_state()

    @hookimpl
    def close_sink(self) -> None:
        self._update(closing=True)
        self._save_state()

    def _check_existing(self, path: Path) -> CsvFileState:
        """Return the state of the file's reusable part. A file that a user edited is renamed."""
        folder, attempt = self._info.run_folder, self._info.attempt
        state = CsvFileState.load(self._state_path)
        if path.exists():
            with path.open("rb") as file:
                if state and state.is_prefix_of(file):
                    if has_only_later_rows(file, folder, state):
                        return state
                    ours = False
                else:
                    writers = [state.attempt] if state else range(attempt, 0, -1)
                    ours = any(is_prefix_of_history(file, folder, writer) for writer in writers)
            if not ours:
                rename_edited(path)
        return CsvFileState(attempt=attempt)

    def _drop_superseded(self) -> None:
        """Drop the superseded rows, and the columns that only they had."""
        found = self._file.state
        last = min(found.last, self._info.cut)
        self._file.rewrite({name: n for name, n in found.columns.items() if n <= last}, last)
        # A row holds its record's time. So if the last row matches the history, they all do.
        if last and not any(map(self._file.ends_with, self._info.history(last - 1, last))):
            self._file.rewrite({}, 0)

    def _update(self, records: RecordBatch | None = None, *, closing: bool = False) -> None:
        file = self._file
        widening = len(self._columns) > len(file.state.columns)
        started = time.monotonic()
        if widening and not closing and file.state.size > _LARGE_FILE and started < self._next_copy:
            return
        if not file.is_intact(thorough=widening or closing):
            if file.path.exists():
                rename_edited(file.path)
            file.rewrite(self._columns, 0)
            self._save_state()
        elif widening:
            file.rewrite(self._columns, file.state.last)
            self._next_copy = time.monotonic() + _PAUSE_FACTOR * (time.monotonic() - started)
            self._save_state()

        last = file.state.last
        if records and records[0].number > last >= self._last_number:
            file.append(records)
            return
        missed = self._info.history(last, self._last_number) if last < self._last_number else ()
        unwritten = chain(missed, (record for record in records or () if record.number > last))
        for batch in in_batches(unwritten):
            file.append(batch)

    def _save_state(self) -> None:
        self._file.state.save(self._state_path)
        self._saved_size = self._file.state.size
