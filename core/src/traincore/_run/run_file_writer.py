"""Keeping `run.json` up to date as attempts start and end."""

import uuid
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from traincore._checkpointing.resume_point import ResumePoint
from traincore._folder.provenance import provenance
from traincore._folder.run_file import RunInfo, this_process, write_run_file
from traincore._history.lineage import latest_attempt
from traincore._run.settings import Settings
from traincore._types.events import Outcome


class RunFileWriter:
    def __init__(self, folder: Path, earlier: RunInfo | None, origin: ResumePoint | None) -> None:
        inherited_id = origin.snapshot.run_id if origin and origin.is_own else None
        self._folder = folder
        self._origin = origin
        self._info = earlier or RunInfo(id=inherited_id or uuid.uuid4().hex[:16], status="running")
        self.run_id = self._info.id
        numbers = [attempt.get("number", 0) for attempt in self._info.attempts]
        if origin and origin.is_own:
            numbers.append(origin.snapshot.internal["attempt"])
        self.attempt: int = max([latest_attempt(folder), *numbers]) + 1

    def start(self, settings: Settings, world_size: int) -> None:
        # The folder is locked, so an attempt with no outcome is dead.
        earlier = [{**a, "outcome": a.get("outcome") or "killed"} for a in self._info.attempts]
        origin = self._origin
        attempt = {
            "number": self.attempt,
            "start": _now(),
            "end": None,
            "outcome": None,
            "reason": None,
            "step": origin.checkpoint.step if origin else 0,
            "resumed_from": str(origin.checkpoint.path) if origin else None,
            "plugins": [plugin.name for plugin in settings.plugins],
            "world_size": world_size,
            **this_process(),
            **provenance(),
        }
        store = settings.store.name if settings.store else self._info.store
        self._write(
            status="running", hparams=settings.hparams, store=store, attempts=[*earlier, attempt]
        )

    def end(self, outcome: Outcome) -> None:
        *earlier, attempt = self._info.attempts
        ending = {
            "end": _now(),
            "outcome": str(outcome),
            "reason": outcome.reason,
            "step": outcome.step,
        }
        self._write(status=str(outcome), attempts=[*earlier, attempt | ending])

    def _write(self, **changes: Any) -> None:
        self._info = replace(self._info, **changes)
        write_run_file(self._folder, self._info)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
