"""Keeping `run.json` up to date as an attempt starts, trains and ends."""

import threading
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from traincore._checkpointing.resume_point import ResumePoint
from traincore._folder.heartbeat import remove_heartbeat, timestamp, with_heartbeat, write_heartbeat
from traincore._folder.run_file import RunInfo, this_process, write_run_file
from traincore._history.lineage import latest_attempt
from traincore._types.events import Outcome
from traincore._types.pace import PaceWatch

_IDLE_HEARTBEAT = 30  # seconds between heartbeats while no batch ends


class RunFileWriter:
    """Writes this attempt's entry in `run.json`. Any thread may update it."""

    def __init__(
        self, folder: Path, earlier: RunInfo | None, resumed: ResumePoint | None, pace: PaceWatch
    ) -> None:
        own = resumed if resumed and resumed.is_own else None
        run_id = own.snapshot.run_id if own else uuid.uuid4().hex[:16]
        self._folder = folder
        self._resumed = resumed
        self._info = earlier or RunInfo(id=run_id, status="running")
        self._earlier_status = earlier and earlier.status.replace("running", "killed")
        self._lock = threading.Lock()
        self._pace = pace
        self._last_heartbeat = 0.0
        self.run_id = self._info.id
        numbers = [each.get("number", 0) for each in (*self._info.attempts, *self._info.rewinds)]
        self.attempt: int = max([latest_attempt(folder), own.attempt if own else 0, *numbers]) + 1

    def start(self, hparams: dict[str, Any], store: str | None, **fields: Any) -> None:
        """Add the attempt. The run's hparams stay as they are until a resumed attempt trains."""
        resumed = self._resumed
        attempt = {
            "number": self.attempt,
            "start": timestamp(time.time()),
            "end": None,
            "outcome": None,
            "reason": None,
            "step": resumed.checkpoint.step if resumed else 0,
            "from_step": resumed.checkpoint.step if resumed else 0,
            "resumed_from": str(resumed.checkpoint.path) if resumed else None,
            "resume_check": "unchecked",
            "hparams": hparams,
            **fields,
            **this_process(),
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

    def heartbeat(self) -> None:
        """Leave the progress in a small file, for other processes and for the next attempt."""
        pace, now = self._pace, time.time()
        has_moved = (pace.batch_time or 0) > self._last_heartbeat
        if has_moved or now - self._last_heartbeat > _IDLE_HEARTBEAT:
            self._last_heartbeat = now
            live = {
                "last_seen": timestamp(now),
                "last_batch_at": timestamp(pace.batch_time),
                "longest_pause": round(pace.longest_pause, 1),
                "phase": pace.position.phase,
            }
            write_heartbeat(self._folder, self.attempt, pace.step, self._progress() | live)

    def end(self, outcome: Outcome, *, has_trained: bool, **fields: Any) -> None:
        """An attempt that ends well but ran no training leaves the run's status as it was."""
        status = str(outcome)
        if status == "completed" and not has_trained:
            status = self._earlier_status or status
        ending = {"end": timestamp(time.time()), "outcome": str(outcome), "reason": outcome.reason}
        if outcome in ("failed", "interrupted"):  # its last step may have been cut short
            fields["finished_step"] = self._pace.position.finished_step
        self.update(ending | {"step": outcome.step} | self._progress() | fields, status=status)
        remove_heartbeat(self._folder)

    def _progress(self) -> dict[str, Any]:
        pace = self._pace
        return {
            "total_steps": pace.position.total_steps,
            "last_step_at": timestamp(pace.step_time),
            "steps_per_second": pace.steps_per_second,
            "save_seconds": round(pace.position.save_seconds, 3),
        }

    def _as_ended(self, attempt: dict[str, Any]) -> dict[str, Any]:
        """The folder is locked, so an earlier attempt that has no outcome was killed."""
        if attempt.get("outcome"):
            return attempt
        attempt = with_heartbeat(self._folder, attempt)
        steps, resumed = [attempt.get("step", 0)], self._resumed
        if resumed and resumed.is_own and resumed.attempt == attempt.get("number"):
            steps.append(resumed.checkpoint.step)
        return attempt | {"outcome": "killed", "step": max(steps)}
