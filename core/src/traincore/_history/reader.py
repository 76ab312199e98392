"""Reads a run's history. It is safe to do so while the run is writing it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from traincore._folder.run_file import RUN_FILE
from traincore._history import frames
from traincore._history.lineage import ENDLESS, Span, journal_file, latest_attempt, lineage
from traincore._history.rows import PackedRows, unpack
from traincore._types.errors import ConfigError, HistoryError
from traincore._types.records import Record
from traincore._utils.messages import warn

T = TypeVar("T")


def history(path: str | os.PathLike[str], *, attempt: int | None = None) -> list[Record]:
    """Return a run's records, in order and without their media.

    With `attempt`, return the history as that attempt left it, including the records that a later
    resume superseded.
    """
    return list(iter_history(path, attempt=attempt))


def iter_history(
    path: str | os.PathLike[str],
    *,
    attempt: int | None = None,
    after: int = 0,
    until: int | None = None,
    skip_train: bool = False,
) -> Iterator[Record]:
    """Like `history`, but in constant memory, for record numbers above `after` and up to `until`.

    `skip_train` leaves out the `train` records, which is far quicker than filtering afterwards.
    """
    folder = Path(path)
    reader = JournalReader(folder, spans_of(folder, attempt), skip_train)
    return reader.read(after, ENDLESS if until is None else until)


def spans_of(folder: Path, attempt: int | None = None) -> list[Span]:
    """The lineage of a run and an attempt that a user named. Raises if either is not there."""
    latest = latest_attempt(folder)
    if not latest and not (folder / RUN_FILE).is_file():
        raise ConfigError(f"{folder} is not a run's folder: it has no {RUN_FILE} and no history.")
    if attempt is not None and not 1 <= attempt <= latest:
        raise ConfigError(f"{folder} has no attempt {attempt}. Its last is {latest}.")
    return lineage(folder, attempt or latest)


class JournalReader:
    """Reads ranges of records from one history, without reading the records before them."""

    def __init__(self, run_folder: Path, spans: list[Span], skip_train: bool = False) -> None:
        self._skip_train = skip_train
        self._folder = run_folder
        self._spans = spans

    def read(self, after: int, until: int) -> Iterator[Record]:
        for rows in self.read_packed(after, until):
            yield from rows.batch()

    def read_packed(self, after: int, until: int) -> Iterator[PackedRows]:
        """The same records, a frame at a time, with no Python object for any value."""
        parse = partial(unpack, skip_train=self._skip_train)
        return (rows for rows in self.read_frames(after, until, parse) if rows.numbers)

    def read_frames(self, after: int, until: int, parse: frames.Parser[T]) -> Iterator[T]:
        """What `parse` makes of each sound frame that holds some of these records."""
        for attempt, last in self._spans:
            last = min(last, until)
            if last > after:
                try:
                    yield from self._read_file(attempt, after, last, parse)
                except OSError as error:
                    raise HistoryError(f"Cannot read the history: {error}.") from error
                after = last

    def _read_file(
        self, attempt: int, after: int, last: int, parse: frames.Parser[T]
    ) -> Iterator[T]:
        path = journal_file(self._folder, attempt)
        with suppress(FileNotFoundError), path.open("rb") as file:
            # What a live run appends from now on is left out. A frame that is half written would
            # look damaged once the next one follows it, and a slow reader might never finish.
            size = os.fstat(file.fileno()).st_size
            for frame in frames.scan(file, frames.skip_to(file, after + 1)):
                final = frame.first + frame.records - 1
                if final <= min(after, last):
                    continue
                if frame.first > last or frame.end > size:
                    break
                if (rows := frames.decode(file, frame, after, last, parse)) is not None:
                    _report_loss(path, after, frame.first - 1)
                    yield rows
                    after = final
                if after >= last:
                    return
        # The newest attempt's file may be still growing, or cut short by a kill. That is no loss.
        if Span(attempt, ENDLESS) not in self._spans:
            _report_loss(path, after, last)


def _report_loss(path: Path, after: int, last: int) -> None:
    if last > after:
        warn(f"records {after + 1} to {last} are missing from {path}, or damaged. Skipping them.")
