"""Choosing where an attempt starts from. Nothing here changes the disk."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from traincore._folder.run_file import RUN_FILE
from traincore._history.lineage import Span, lineage
from traincore._plugins.hooks import Hooks
from traincore._ranks.base import SingleProcess
from traincore._types.checkpoints import Checkpoint, Snapshot
from traincore._types.errors import CheckpointError, ConfigError, DamagedCheckpointError
from traincore._utils.messages import warn

INTERNAL_VERSION = 1
_PLACE = "the choice of a checkpoint"


@dataclass(frozen=True)
class ResumePoint:
    checkpoint: Checkpoint
    snapshot: Snapshot
    is_own: bool
    """It is this run's checkpoint, so the history goes on from it."""
    damaged: Sequence[Checkpoint] = ()

    def history(self, folder: Path) -> list[Span]:
        """The records that the new attempt builds on."""
        internal = self.snapshot.internal
        return lineage(folder, internal["attempt"], internal["last_record"]) if self.is_own else []


@dataclass(frozen=True)
class CheckpointReader:
    """Lists and loads checkpoints so that every rank comes to the same one."""

    store: Hooks
    ranks: SingleProcess = field(default_factory=SingleProcess)
    meshes: Sequence[Any] = ()

    def list(self, folder: Path) -> Sequence[Checkpoint]:
        return self.ranks.lead(_PLACE, lambda: self.store.list_checkpoints(folder=folder) or ())

    def load(self, path: Path) -> Snapshot:
        if self.ranks.rank and not path.exists():
            raise ConfigError(
                f"Rank {self.ranks.rank} cannot see {path}. To resume, every rank needs the run's "
                "folder: put it on a shared filesystem."
            )
        snapshot = damage = None
        try:
            snapshot = self.store.load_checkpoint(path=path, meshes=self.meshes)
        except DamagedCheckpointError as error:
            damage = str(error)
        if damage := next(filter(None, self.ranks.exchange(_PLACE, damage)), None):
            raise DamagedCheckpointError(damage)
        if not isinstance(snapshot, Snapshot):
            raise CheckpointError(f"The store's load_checkpoint must return a Snapshot for {path}.")
        if (version := snapshot.internal.get("version")) != INTERNAL_VERSION:
            raise CheckpointError(
                f"{path} holds a position in format version {version}, and this traincore reads "
                f"version {INTERNAL_VERSION}. Upgrade traincore."
            )
        return snapshot

    def last_whole(self, checkpoints: Sequence[Checkpoint]) -> ResumePoint:
        damage: dict[Path, str] = {}
        for checkpoint in reversed(checkpoints):
            try:
                snapshot = self.load(checkpoint.path)
            except DamagedCheckpointError as error:
                damage[checkpoint.path] = str(error)
                continue
            for found in damage.values():
                warn(f"{found} Using {checkpoint.path.name} instead.")
            return ResumePoint(
                checkpoint, snapshot, True, [c for c in checkpoints if c.path in damage]
            )
        raise DamagedCheckpointError(
            "\n  ".join(["Every checkpoint of this run is damaged:", *damage.values()])
            + "\nRestore one from a copy, or move them all away to start from step 1."
        )


def find_resume_point(
    folder: Path, resume: str | os.PathLike[str], reader: CheckpointReader | None, *, has_run: bool
) -> ResumePoint | None:
    checkpoints = reader.list(folder) if reader else ()
    if resume == "never":
        if has_run or checkpoints:
            raise ConfigError(
                f'{folder} already holds a run, and resume="never". '
                'Choose another folder, and another mirror if it has one, or use resume="auto".'
            )
        return None
    if reader is not None and checkpoints:
        return reader.last_whole(checkpoints)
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
    return _from_elsewhere(reader, Path(resume).expanduser().absolute())


def _from_elsewhere(reader: CheckpointReader, path: Path) -> ResumePoint:
    if not path.exists():
        raise ConfigError(
            f'resume= must be "auto", "never", "must" or the path of a checkpoint, '
            f"but there is nothing at {path}."
        )
    if (path / RUN_FILE).exists():
        if not (checkpoints := reader.list(path)):
            raise ConfigError(f"resume= names the run in {path}, which has no checkpoint.")
        return replace(reader.last_whole(checkpoints), is_own=False, damaged=())
    snapshot = reader.load(path)
    found = Checkpoint(
        path=path, step=snapshot.step, epoch=snapshot.epoch, metrics=snapshot.metrics
    )
    return ResumePoint(found, snapshot, is_own=False)
