"""`traincore.rewind`: making a run go on from an earlier checkpoint.

Its entry in `run.json` is what makes a rewind count. The next start does whatever a kill kept it
from doing after that.
"""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from traincore._folder.heartbeat import timestamp, with_heartbeat
from traincore._folder.inbox import Inbox
from traincore._folder.run_file import RunInfo, lock_run, read_run, read_run_file, write_run_file
from traincore._history import reports
from traincore._history.lineage import latest_attempt
from traincore._history.writer import JournalWriter
from traincore._run.settings import check_count
from traincore._steering.copies import update_copies
from traincore._steering.saved_step import find_saved_step, store_with
from traincore._types.checkpoints import Checkpoint, Snapshot
from traincore._types.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Rewound:
    """What a rewind did."""

    checkpoint: Checkpoint
    """The checkpoint that the next start goes on from."""
    moved_aside: tuple[int, ...]
    """The steps of the later checkpoints."""
    earlier_attempt: int
    """`traincore.history(folder, attempt=)` with this number gives the history as it was before."""


def rewind(
    folder: str | os.PathLike[str], to_step: int, *, skip_batches: int = 0, store: object = None
) -> Rewound:
    """Make the next start of a run go on from an earlier checkpoint. Deletes nothing.

    Raises `ConfigError` if the run is live, or has no checkpoint at that step.

    Args:
        folder: The run's folder.
        to_step: The checkpoint's step. Later checkpoints and records are superseded.
        skip_batches: How many batches to drop before the next step.
        store: As for `load`.
    """
    path, step = Path(folder).expanduser().absolute(), check_count("to_step", to_step, 0)
    count = check_count("skip_batches", skip_batches, 0)
    run, hooks = read_run(path), store_with("rewind_checkpoints", path, store)
    if run.status == "running":
        steps = sorted({each.step for each in hooks.list_checkpoints(folder=path) or ()})
        raise ConfigError(
            f"The run in {path} is live. Stop it first, with `traincore stop`. "
            f"Its checkpoints are at steps: {', '.join(map(str, steps)) or 'none'}."
        )
    point, kept = find_saved_step(path, run, hooks, step)
    if count:
        _check_can_skip(point.snapshot, count)
    with lock_run(path, brief=True):
        now, listed = read_run_file(path), hooks.list_checkpoints(folder=path) or ()
        is_same = now is not None and (now.attempts, now.rewinds) == (run.attempts, run.rewinds)
        if not is_same or point.checkpoint.path not in [each.path for each in listed]:
            raise ConfigError(f"Another process has just used {path}. Try again.")
        earlier = latest_attempt(path)
        number = max(earlier, *(each["number"] for each in run.attempts + run.rewinds), 0) + 1
        entry = {"number": number, "time": timestamp(time.time()), "step": step}
        entry |= {"checkpoint": point.checkpoint.path.name, "skip_batches": count}
        write_run_file(path, _with_rewind(path, run, entry))
        Inbox(path).close()
        reports.carry_over(path, kept, step)
        JournalWriter(path, number, kept).close()
        reports.write_waiting(path)
        hooks.rewind_checkpoints(folder=path, step=step)
        update_copies(path, hooks)
    later = tuple(sorted({each.step for each in listed if each.step > step}))
    return Rewound(checkpoint=point.checkpoint, moved_aside=later, earlier_attempt=earlier)


def _with_rewind(folder: Path, run: RunInfo, entry: dict[str, object]) -> RunInfo:
    """The folder is locked, so an attempt that has no outcome was killed."""
    attempts = [
        each if each.get("outcome") else with_heartbeat(folder, each) | {"outcome": "killed"}
        for each in run.attempts
    ]
    return replace(run, status="stopped", attempts=attempts, rewinds=[*run.rewinds, entry])


def _check_can_skip(snapshot: Snapshot, count: int) -> None:
    if count >= 2**63:
        raise ConfigError(f"skip_batches is {count}, which is more than any loader has.")
    loop = snapshot.internal["loop"]
    if not loop.get("can_skip", True):
        raise ConfigError(
            "This run's trainer counts an epoch's batches itself, as the Hugging Face Trainer and "
            "Lightning do, so none can be skipped. Rewind without skipping, and change the data."
        )
    if loop["trail"].get("has_user_steps") and not loop.get("added"):
        raise ConfigError(
            "This run's steps take no batches from run.train or run.add_loader, so none can be "
            "skipped. Rewind without skipping, and change the data in the script."
        )
