"""Knowing how much of the history W&B really has.

The client buffers rows for many seconds, offline too, so a kill loses some that it had accepted.
Every row therefore carries a mark, and an attempt goes on from the last mark that was stored.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import traincore

ATTEMPT, RECORD = MARK_KEYS = "traincore_attempt", "traincore_record"


class Mark(NamedTuple):
    """W&B has the history, as this attempt saw it, up to this record."""

    attempt: int = 0
    record: int = 0

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Mark":
        return cls(int(row.get(ATTEMPT, 0)), int(row.get(RECORD, 0)))


class Ledger:
    """What the sink remembers between attempts. Losing it only means that rows are sent again."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "ledger.json"
        self.run_id: str | None = None
        self.finished = Mark()
        """Where the last attempt to close cleanly ended. Its offline file may be gone by now."""
        self._kept: dict[int, int] = {}  # by attempt: how many earlier records it left standing
        with suppress(OSError, ValueError, TypeError, KeyError):
            data = json.loads(self._file.read_bytes())
            self._kept = {int(attempt): int(kept) for attempt, kept in data["kept"]}
            self.run_id, self.finished = data["run_id"], Mark.of(data["finished"])

    def note_start(self, run_id: str, attempt: int, kept: int) -> None:
        if run_id != self.run_id:
            self.run_id, self.finished = run_id, Mark()
        self._kept.setdefault(attempt, kept)
        self._save()

    def note_finish(self, mark: Mark) -> None:
        self.finished = mark
        self._save()

    def still_valid(self, mark: Mark) -> int:
        """How many of the records behind a mark no later resume has superseded."""
        later = (kept for attempt, kept in self._kept.items() if attempt > mark.attempt)
        return min([mark.record, *later])

    def _save(self) -> None:
        finished = dict(zip(MARK_KEYS, self.finished, strict=True))
        data = {"run_id": self.run_id, "finished": finished, "kept": list(self._kept.items())}
        traincore.write_atomically(self._file, json.dumps(data).encode())
