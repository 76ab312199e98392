"""Keeping the evaluations that were logged after the checkpoint that a run resumes from.

A resume cuts the history at its checkpoint, because a training script logs the rest again. Two
kinds of record are not logged again, and so are kept:

- Those of an attempt that only evaluated. Later attempts build on its history.
- Those that a training script logged at the checkpoint's step, such as its final test, when this
  attempt runs no step and does not repeat them. They are written again as it ends.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from traincore._checkpointing.resume_point import Attempts, ResumePoint
from traincore._history import reports
from traincore._history.lineage import ENDLESS, Span, lineage
from traincore._history.reader import JournalReader
from traincore._types.records import Record
from traincore._values.draft import Draft
from traincore._values.means import means_of_entries


class EarlierEvaluations:
    """Finds where a resumed attempt's history starts, and which earlier records it must keep."""

    def __init__(self, folder: Path, resumed: ResumePoint, attempts: Attempts) -> None:
        self._folder = folder
        self._step = resumed.snapshot.step
        self._checkpoint_record = resumed.snapshot.internal["last_record"]
        since = [
            each
            for each in attempts
            if each.get("number", 0) > resumed.attempt
            and Path(each.get("resumed_from") or "").name == resumed.checkpoint.path.name
        ]
        self._attempts = [resumed.attempt, *(each["number"] for each in since)]
        ends = [(a["number"], a["evaluated_until"]) for a in since if "evaluated_until" in a]
        self.inherits: list[Span] = lineage(
            folder, *max([(resumed.attempt, self._checkpoint_record), *ends])
        )
        """The records that the new attempt builds on."""

    def new_among(self, drafts: Sequence[Draft]) -> list[Draft]:
        """Leave out the results that an earlier attempt which only evaluated has already logged."""
        kept = [(each.phase, repr(dict(each.values))) for each in self._read(self.inherits)]
        return [
            (step, epoch, time, phase, entries, media)
            for step, epoch, time, phase, entries, media in drafts
            if media or (phase, repr(means_of_entries(entries))) not in kept
        ]

    def not_repeated_by(self, attempt: int) -> list[Draft]:
        """The records at the checkpoint's step that were cut, and that this attempt lacks."""
        known = set(map(_kind, self._read(lineage(self._folder, attempt))))
        missing: list[Record] = []
        for earlier in reversed(self._attempts):
            found = [r for r in self._read(lineage(self._folder, earlier)) if _kind(r) not in known]
            known.update(map(_kind, found))
            missing += found
        return [
            (each.step, each.epoch, each.time, each.phase, [(dict(each.values), 1)], None)
            for each in sorted(missing, key=lambda each: each.time)
        ]

    def _read(self, spans: list[Span]) -> Iterator[Record]:
        """The records after the checkpoint that are still at its step, less those of steps."""
        reported = reports.entered(self._folder)  # these are kept by other means
        for record in JournalReader(self._folder, spans).read(self._checkpoint_record, ENDLESS):
            if reports.key_of(record) in reported:
                continue
            if record.step > self._step:
                return
            if record.phase != "train" and record.values:
                yield record


def _kind(record: Record) -> tuple[str, frozenset[str]]:
    return record.phase, frozenset(record.values)
