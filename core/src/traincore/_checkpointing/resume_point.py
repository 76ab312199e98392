"""Choosing the checkpoint that an attempt resumes from. Nothing here changes the disk."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from traincore._checkpointing.reader import CheckpointReader
from traincore._folder.command import without_secrets
from traincore._folder.provenance import script_checksum
from traincore._folder.rewinds import gone_back_since
from traincore._folder.run_file import RUN_FILE, RunInfo
from traincore._types.checkpoints import Checkpoint, Snapshot
from traincore._types.errors import ConfigError
from traincore._utils.messages import warn

Attempts = Sequence[Mapping[str, Any]]
"""The earlier attempts, as `run.json` lists them."""


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that an attempt goes on from."""

    checkpoint: Checkpoint
    snapshot: Snapshot
    is_own: bool
    """It is this run's checkpoint, so the history goes on from it."""
    damaged: Sequence[Checkpoint] = ()
    """The newer checkpoints that were damaged."""
    stop: str | None = None
    """The saved reason for a stop. None if an attempt has since ended as `stopped`."""
    was_completed: bool = False
    """The attempt that saved it ran to the script's end."""
    is_same_command: bool = False
    """The attempt that saved it had this attempt's command line."""
    has_gone_back: bool = False
    """A rewind or a fork came after that attempt, so what it did after saving no longer counts."""

    @property
    def attempt(self) -> int:
        """The number of the attempt that saved it."""
        return int(self.snapshot.internal["attempt"])


def find_resume_point(
    folder: Path,
    resume: str | os.PathLike[str],
    reader: CheckpointReader | None,
    earlier: RunInfo | None,
) -> ResumePoint | None:
    """Apply `Run(resume=)`. `reader` is None with no store, and `earlier` with no `run.json`."""
    if resume == "restart":
        return None
    if resume == "never":
        if earlier is not None or (reader and reader.list(folder)):
            raise ConfigError(
                f'{folder} already holds a run, and resume="never". '
                'Choose another folder, and another mirror if it has one, or use resume="auto".'
            )
        return None
    if reader is not None and (point := _own_checkpoint(reader, folder, earlier)):
        return point
    if resume == "auto":
        return None
    if reader is None:
        raise ConfigError(
            f"resume={os.fspath(resume)!r} needs a plugin that stores checkpoints, and none is on. "
            "Add 'checkpoint' to plugins=."
        )
    if resume == "must":
        raise ConfigError(
            f'{folder} has no checkpoint, and resume="must". '
            'Check the path, or use resume="auto" to start from step 1.'
        )
    return _other_checkpoint(reader, Path(resume).expanduser().absolute())


def _own_checkpoint(
    reader: CheckpointReader, folder: Path, earlier: RunInfo | None
) -> ResumePoint | None:
    """The newest whole one, unless this script has already failed to resume from it."""
    attempts = earlier.attempts if earlier else []
    failed = _failed_in_empty_pass(attempts)

    def by_preference(listed: Sequence[Checkpoint]) -> Sequence[Checkpoint]:
        return sorted(listed, key=lambda each: each.path.name not in failed)

    if (found := reader.load_newest(folder, by_preference)) is None:
        return None
    point = ResumePoint(found.checkpoint, found.snapshot, is_own=True, damaged=found.damaged)
    if failed:
        point = _avoid_empty_pass(point, failed, reader.list(folder))
    has_gone_back = bool(earlier and gone_back_since(earlier, point.attempt))
    outcomes = [a.get("outcome") for a in attempts if a.get("number", 0) >= point.attempt]
    is_stop_over = has_gone_back or "stopped" in outcomes
    saver = next((each for each in attempts if each.get("number") == point.attempt), {})
    return replace(
        point,
        stop=None if is_stop_over else point.snapshot.internal["loop"].get("stop"),
        has_gone_back=has_gone_back,
        was_completed=saver.get("outcome") == "completed" and not has_gone_back,
        is_same_command=saver.get("command") == without_secrets(sys.argv),
    )


def _failed_in_empty_pass(attempts: Attempts) -> set[str]:
    """The names of the checkpoints from which this script resumed, ran an empty pass and raised."""
    since_restart = max((i for i, each in enumerate(attempts) if each.get("restarted")), default=0)
    marked = [each for each in attempts[since_restart:] if "failed_in_empty_pass" in each]
    script = script_checksum() if marked else None
    return {Path(a["resumed_from"]).name for a in marked if a["failed_in_empty_pass"] == script}


def _avoid_empty_pass(
    point: ResumePoint, failed: set[str], listed: Sequence[Checkpoint]
) -> ResumePoint:
    name, snapshot = point.checkpoint.path.name, point.snapshot
    cause = "because a pass had no batch left. After a pass, read run.metrics, not local totals"
    if name in failed and not snapshot.ends_epoch:
        warn(
            f"this resume may not be exact: the rest of epoch {snapshot.epoch} is skipped. There "
            f"is no older checkpoint, and the script failed when it resumed from {name}, {cause}."
        )
        return replace(point, snapshot=replace(snapshot, ends_epoch=True))
    if (newest := listed[-1].path.name) in failed and newest != name:
        warn(f"resuming from {name}. The script failed when it resumed from {newest}, {cause}.")
    return point


def _other_checkpoint(reader: CheckpointReader, path: Path) -> ResumePoint:
    if not path.exists():
        raise ConfigError(
            'resume= must be "auto", "never", "must", "restart" or the path of a checkpoint, '
            f"but there is nothing at {path}."
        )
    if (path / RUN_FILE).exists():
        if (found := reader.load_newest(path)) is None:
            raise ConfigError(f"resume= names the run in {path}, which has no checkpoint.")
        return ResumePoint(found.checkpoint, found.snapshot, is_own=False)
    snapshot = reader.load(path)
    checkpoint = Checkpoint(
        path=path, step=snapshot.step, epoch=snapshot.epoch, metrics=snapshot.metrics
    )
    return ResumePoint(checkpoint, snapshot, is_own=False)
