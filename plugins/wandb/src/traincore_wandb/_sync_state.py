"""Tracking how much of the history W&B has stored.

The SDK buffers rows for many seconds, offline too, so a kill loses some that it had accepted.
Every row therefore carries its attempt and record number. The next attempt reads those from the
last stored row, and sends what follows.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import traincore

ATTEMPT, RECORD = POSITION_KEYS = "traincore_attempt", "traincore_record"


class SyncPosition(NamedTuple):
    """A place in the history: the attempt that sent a row, and the number of its record."""

    attempt: int = 0
    record: int = 0

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "SyncPosition":
        return cls(int(row.get(ATTEMPT, 0)), int(row.get(RECORD, 0)))


class SyncState:
    """What the sink remembers between attempts. Losing it only means that rows are sent again."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "ledger.json"
        self.run_id: str | None = None
        self.finished = SyncPosition()
        """The end of the last attempt that closed cleanly, whose offline file may be deleted."""
        # For each attempt, the number of earlier records that its resume kept.
        self._kept: dict[int, int] = {}
        with suppress(OSError, ValueError, TypeError, KeyError):
            data = json.loads(self._file.read_bytes())
            self._kept = {int(attempt): int(kept) for attempt, kept in data["kept"]}
            self.run_id, self.finished = data["run_id"], SyncPosition.from_row(data["finished"])

    def record_start(self, run_id: str, attempt: int, kept: int) -> None:
        if run_id != self.run_id:
            self.run_id, self.finished = run_id, SyncPosition()
        self._kept.setdefault(attempt, kept)
        self._save()

    def record_finish(self, position: SyncPosition) -> None:
        self.finished = position
        self._save()

    def valid_records(self, position: SyncPosition) -> int:
        """The number of records up to this position that no later resume has superseded."""
        later = (kept for attempt, kept in self._kept.items() if attempt > position.attempt)
        return min([position.record, *later])

    def _save(self) -> None:
        finished = dict(zip(POSITION_KEYS, self.finished, strict=True))
        data = {"run_id": self.run_id, "finished": finished, "kept": list(self._kept.items())}
        traincore.write_atomically(self._file, json.dumps(data).encode())
