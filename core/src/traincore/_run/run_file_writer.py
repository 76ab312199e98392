"""Keeping `run.json` up to date as an attempt starts, trains and ends."""

import json
import threading
import uuid
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from traincore._checkpointing.resume_point import ResumePoint
from traincore._folder.provenance import provenance
from traincore._folder.run_file import RunInfo, this_process, write_run_file
from traincore._history.lineage import latest_attempt
from traincore._types.events import Outcome
from traincore._utils.files import write_atomically

_STEP_FILE = ".step"


class RunFileWriter:
    """Writes this attempt's entry in `run.json`. Any thread may update it."""

    def __init__(self, folder: Path, earlier: RunInfo | None, resumed: ResumePoint | None) -> None:
        own = resumed if resumed and resumed.is_own else None
        run_id = own.snapshot.run_id if own else uuid.uuid4().hex[:16]
        self._folder = folder
        self._resumed = resumed
        self._info = earlier or RunInfo(id=run_id, status="running")
        self._earlier_status = earlier and earlier.status.replace("running", "killed")
        self._lock = threading.Lock()
        self._noted_step = 0
        self.run_id = self._info.id
        numbers = [attempt.get("number", 0) for attempt in self._info.attempts]
        self.attempt: int = max([latest_attempt(folder), own.attempt if own else 0, *numbers]) + 1

    def start(self, hparams: dict[str, Any], store: str | None, **fields: Any) -> None:
        """Add the attempt. The run's hparams stay as they are until a resumed attempt trains."""
        resumed = self._resumed
        attempt = {
            "number": self.attempt,
            "start": _now(),
            "end": None,
            "outcome": None,
            "reason": None,
            "step": resumed.checkpoint.step if resumed else 0,
            "resumed_from": str(resumed.checkpoint.path) if resumed else None,
            "resume_check": "unchecked",
            "hparams": hparams,
            **fields,
            **this_process(),
            **provenance(),
        }
        if resumed and resumed.is_own:
            hparams = self._info.hparams if self._earlier_status else dict(resumed.snapshot.hparams)
        earlier = [self._as_ended(each) for each in self._info.attempts]
        self._info = replace(self._info, attempts=[*earlier, attempt])
        self.update(status="running", hparams=hparams, store=store or self._info.store)

    def update(self, attempt: dict[str, Any] | None = None, **changes: Any) -> None:
        """Change fields of this attempt's entry, and of the run."""
        with self._lock:
            *earlier, own = self._info.attempts
            self._info = replace(self._info, attempts=[*earlier, own | (attempt or {})], **changes)
            write_run_file(self._folder, self._info)

    def set_hparams(self, hparams: dict[str, Any]) -> None:
        if hparams != self._info.hparams:
            self.update(hparams=hparams)

    def note_step(self, step: int) -> None:
        """Leave the step in a small file, from which the next attempt learns where a kill came."""
        if step > self._noted_step:
            self._noted_step = step
            with suppress(OSError):  # it only makes the killed attempt's entry less precise
                data = json.dumps([self.attempt, step]).encode()
                write_atomically(self._folder / _STEP_FILE, data, durable=False)

    def end(self, outcome: Outcome, *, has_trained: bool, **fields: Any) -> None:
        """An attempt that ends well but ran no training leaves the run's status as it was."""
        status = str(outcome)
        if status == "completed" and not has_trained:
            status = self._earlier_status or status
        ending = {"end": _now(), "outcome": str(outcome), "reason": outcome.reason}
        self.update(ending | {"step": outcome.step} | fields, status=status)
        with suppress(OSError):
            (self._folder / _STEP_FILE).unlink()

    def _as_ended(self, attempt: dict[str, Any]) -> dict[str, Any]:
        """The folder is locked, so an earlier attempt that has no outcome was killed."""
        if attempt.get("outcome"):
            return attempt
        steps, resumed = [attempt.get("step", 0)], self._resumed
        if resumed and resumed.is_own and resumed.attempt == attempt.get("number"):
            steps.append(resumed.checkpoint.step)
        with suppress(OSError, ValueError, TypeError):
            number, step = json.loads((self._folder / _STEP_FILE).read_bytes())
            steps += [int(step)] if number == attempt.get("number") else []
        return attempt | {"outcome": "killed", "step": max(steps)}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
