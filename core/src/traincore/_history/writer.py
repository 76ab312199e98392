"""Writes one attempt's journal file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from traincore._history import frames
from traincore._history.lineage import Span, header, journal_file
from traincore._types.batches import RecordBatch
from traincore._types.errors import HistoryError
from traincore._types.records import Record
from traincore._utils.files import sync_folder, write_atomically


class JournalWriter:
    """Creates the file, and appends a frame for each batch of records."""

    def __init__(self, run_folder: Path, attempt: int, inherits: list[Span] | None) -> None:
        """With None for `inherits`, it goes on with the file of an attempt that is over."""
        self._path = journal_file(run_folder, attempt)
        with self._as_history_error():
            if inherits is None:
                # A reader jumps to the end of a torn frame, so the next must not start before it.
                with self._path.open("r+b") as file:
                    file.write(bytes(frames.missing_bytes(file)))
            else:
                self._path.parent.mkdir(exist_ok=True)
                write_atomically(self._path, header(inherits))
                sync_folder(run_folder)
            self._file = self._path.open("ab", buffering=0)

    def append(self, records: Sequence[Record]) -> None:
        unwritten = memoryview(frames.encode(RecordBatch.of(records)))
        with self._as_history_error():
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]

    def sync(self) -> None:
        with self._as_history_error():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _as_history_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HistoryError(
                f"Cannot write the history to {self._path}: {error}. "
                "Fix that and start again: the run resumes from its newest checkpoint."
            ) from error
