"""Results that another process adds to the history, and keeping them through resumes.

A report waits as a file in the inbox. Whoever holds the folder's lock enters it in the list of
reports, writes it to the journal, and removes the file once that is on disk. A resume cuts the
history at a record's number, so it first puts back in the inbox those that it must keep. After a
kill at any point, the report is in the inbox or the history, and the list tells if it is in both.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from traincore._folder.inbox import REPORT, Inbox
from traincore._history.bisection import last_number
from traincore._history.lineage import ENDLESS, FOLDER, Span, latest_attempt, lineage, shared_length
from traincore._history.reader import JournalReader
from traincore._history.writer import JournalWriter
from traincore._types.errors import HistoryError
from traincore._types.records import Record
from traincore._utils.files import write_atomically
from traincore._utils.messages import warn

Key = tuple[float, int, str]
"""The time, step and phase, by which a record is known to be a report."""


class Report(NamedTuple):
    """A record that has no number yet."""

    step: int
    epoch: int
    time: float
    name: str
    values: dict[str, float]

    @classmethod
    def of(cls, record: Record) -> "Report":
        return cls(record.step, record.epoch, record.time, record.phase, dict(record.values))

    @property
    def key(self) -> Key:
        return self.time, self.step, self.name


def key_of(record: Record) -> Key:
    return record.time, record.step, record.phase


def post(folder: Path, report: Report) -> None:
    Inbox(folder).post(REPORT, report._asdict())


def read(message: Path) -> Report | None:
    """None if the file cannot be read. A damaged one is renamed, so that it is warned of once."""
    try:
        fields = json.loads(message.read_bytes())
        step, epoch, values = fields["step"], fields["epoch"], fields["values"]
        # Anything else would fail the run when the journal packs it.
        if not values or {type(step), type(epoch)} != {int} or min(step, epoch) < 0:
            raise ValueError("it has no step, epoch or values")
        for number in (step, epoch, *values.values()):
            if type(number) is not float and (type(number) is not int or not _fits(number)):
                raise ValueError("it has a value that is no number")
        return Report(step, epoch, float(fields["time"]), str(fields["name"]), values)
    except OSError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as e:
        with suppress(OSError):
            kept = message.rename(message.with_suffix(".damaged"))
            warn(f"the report {kept} is damaged ({e!r}), so it is left out. Report it again.")
        return None


def in_inbox(folder: Path) -> dict[Path, Report]:
    return {each: report for each in Inbox(folder).messages(REPORT) if (report := read(each))}


def enter(folder: Path, attempt: int, report: Report, *, after: int) -> None:
    """List a report that is about to become a record, with a number above `after`."""
    path = _list_file(folder, attempt)
    try:
        with path.open("ab") as file:
            # The newline comes first, so that it ends a line that a kill tore.
            file.write(b"\n" + json.dumps([*report.key, after]).encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise HistoryError(f"Cannot write {path}: {error}.") from error


def entered(folder: Path) -> dict[Key, int]:
    """Every report that was listed, with its latest `after`."""
    found: dict[Key, int] = {}
    for line in _all_lists(folder).splitlines():
        with suppress(ValueError, TypeError, OverflowError, RecursionError):
            time, step, name, after = json.loads(line)
            found[time, step, name] = int(after)
    return found


def copy_list(folder: Path, new_folder: Path, attempt: int) -> None:
    if lines := _all_lists(folder):
        write_atomically(_list_file(new_folder, attempt), lines)


def write_waiting(folder: Path) -> None:
    """Append the inbox's reports to the newest journal, which no attempt may have open."""
    messages, attempt = in_inbox(folder), latest_attempt(folder)
    if not attempt or not messages:
        return
    waiting = {report.key: report for report in messages.values()}
    journal = JournalWriter(folder, attempt, inherits=None)
    try:
        spans, listed = lineage(folder, attempt), entered(folder)
        after = min((listed[key] for key in waiting.keys() & listed), default=ENDLESS)
        for record in _among(waiting, folder, spans, after):
            waiting.pop(key_of(record), None)
        for number, report in enumerate(waiting.values(), last_number(folder, spans) + 1):
            enter(folder, attempt, report, after=number - 1)
            journal.append([Record(number, *report)])
        journal.sync()
    finally:
        journal.close()
    Inbox(folder).remove(*messages)


def cut_off(folder: Path, kept: list[Span], step: int) -> list[Report]:
    """The reports up to a step that are in the history, but not among the `kept` records."""
    if not (listed := {key for key in entered(folder) if key[1] <= step}):
        return []
    spans = lineage(folder, latest_attempt(folder))
    shared = shared_length(spans, kept)
    listed -= set(map(key_of, _among(listed, folder, kept, shared)))
    return list(map(Report.of, _among(listed, folder, spans, shared)))


def carry_over(folder: Path, kept: list[Span], step: int) -> None:
    """Call before a new journal cuts the history to `kept`. The inbox then has what it must add."""
    write_waiting(folder)
    for report in cut_off(folder, kept, step):
        post(folder, report)


def _among(keys: Iterable[Key], folder: Path, spans: list[Span], after: int) -> Iterator[Record]:
    wanted = set(keys)
    records = JournalReader(folder, spans, skip_train=True).read(after, ENDLESS)
    return (record for record in records if key_of(record) in wanted)


def _list_file(folder: Path, attempt: int) -> Path:
    """It lies beside the attempt's journal, and only grows, so a mirror takes it along."""
    return folder / FOLDER / f"reports-{attempt:04d}.jsonl"


def _all_lists(folder: Path) -> bytes:
    files = sorted((folder / FOLDER).glob("reports-*.jsonl"), key=lambda f: (len(f.name), f.name))
    try:
        return b"".join(file.read_bytes() for file in files)
    except OSError as error:
        raise HistoryError(f"Cannot read the history: {error}.") from error


def _fits(number: int) -> bool:
    return -(2**63) <= number < 2**63
