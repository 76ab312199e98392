"""`traincore.status`: whether a run is alive, and when it will end."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from traincore._checkpointing.load import store_for
from traincore._folder.heartbeat import seconds_of, with_heartbeat
from traincore._folder.rewinds import gone_back_since
from traincore._folder.run_file import read_run
from traincore._plugins.discovery import Catalog
from traincore._status.attempts import last_finished_step
from traincore._types.checkpoints import Checkpoint

_STALLED_AFTER_SECONDS = 300
_STALLED_AFTER_PAUSES = 3


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """How a run stands. What is not known is None."""

    status: str
    """As in `RunInfo`."""
    stalled: bool
    """Whether it is running, but no batch has ended for five minutes, and for three times as long
    as any earlier pause of this attempt."""
    reason: str | None
    """Why the latest attempt ended, or that the run was rewound or forked since."""
    attempt: int | None
    """The number of the latest attempt."""
    host: str | None
    """The machine of that attempt, or of its rank 0."""
    pid: int | None
    """Its process there."""
    step: int
    """The last step that it finished, or the one to which the run was rewound since."""
    total_steps: int | None
    """The step at which the run is expected to end."""
    phase: str | None
    """What a running attempt is in: `train`, an evaluation's name, `epoch` or `run`."""
    seconds_since_step: float | None
    """The time since a step last ended, to within a second."""
    steps_per_second: float | None
    """The attempt's mean speed, evaluations and saves included."""
    seconds_left: float | None
    """The time to `total_steps` at that speed, if it is running."""
    newest_checkpoint: Checkpoint | None
    """The newest that the run's store lists, if that store is installed."""
    best_checkpoint: Checkpoint | None
    """The one that the store ranks first."""


def status(path: str | os.PathLike[str]) -> RunStatus:
    """Tell how the run in a folder stands, from any process or machine that sees the folder."""
    folder = Path(path).expanduser().absolute()
    checkpoints = _checkpoints(folder)  # first, because importing the store takes seconds
    info = read_run(folder)
    entries = [with_heartbeat(folder, entry) for entry in info.attempts]
    is_running = info.status == "running"
    # A start that only evaluates leaves the status as it was, and so the rest too.
    trained = [each for each in entries if "evaluated_until" not in each]
    latest = trained[-1] if trained else {}
    last_step_at = next(filter(None, (e.get("last_step_at") for e in reversed(entries))), None)
    step, total = last_finished_step(latest), latest.get("total_steps")
    reason = latest.get("reason")
    if back := gone_back_since(info, latest.get("number", 0)):
        step, reason = back["step"], "forked" if back is info.parent else "rewound"
    speed = latest.get("steps_per_second")
    patience = max(_STALLED_AFTER_SECONDS, _STALLED_AFTER_PAUSES * latest.get("longest_pause", 0))
    return RunStatus(
        status=info.status,
        stalled=is_running and (_seconds_since(latest.get("last_batch_at")) or 0) > patience,
        reason=reason,
        attempt=latest.get("number"),
        host=latest.get("host"),
        pid=latest.get("pid"),
        step=step,
        total_steps=total,
        phase=latest.get("phase") if is_running else None,
        seconds_since_step=_seconds_since(last_step_at),
        steps_per_second=speed,
        seconds_left=max(total - step, 0) / speed if is_running and total and speed else None,
        newest_checkpoint=checkpoints[-1] if checkpoints else None,
        best_checkpoint=next((each for each in checkpoints if each.rank == 1), None),
    )


def _seconds_since(timestamp: str | None) -> float | None:
    then = seconds_of(timestamp)
    return None if then is None else round(max(time.time() - then, 0.0), 3)


def _checkpoints(folder: Path) -> Sequence[Checkpoint]:
    if (store := read_run(folder).store) not in Catalog().names:
        return []
    return store_for(folder, store).list_checkpoints(folder=folder) or []
