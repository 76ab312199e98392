"""Choosing where an attempt starts from. Nothing here changes the disk."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from traincore._checkpoints import Checkpoint, Snapshot
from traincore._errors import CheckpointError, ConfigError, DamagedCheckpointError
from traincore._folder import RUN_FILE
from traincore._history.lineage import Span, lineage
from traincore._messages import warn
from traincore._plugins.hooks import Hooks
from traincore._ranks.team import Team

INTERNAL_VERSION = 1
_PLACE = "the choice of a checkpoint"


@dataclass(frozen=True)
class Origin:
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
class Finder:
    """Lists and loads checkpoints so that every rank comes to the same one."""

    store: Hooks
    team: Team = field(default_factory=Team)
    meshes: Sequence[Any] = ()

    def list(self, folder: Path) -> Sequence[Checkpoint]:
        return self.team.lead(_PLACE, lambda: self.store.list_checkpoints(folder=folder) or ())

    def load(self, path: Path) -> Snapshot:
        if self.team.rank and not path.exists():
            raise ConfigError(
                f"Rank {self.team.rank} cannot see {path}. To resume, every rank needs the run's "
                "folder: put it on a shared filesystem."
            )
        snapshot = damage = None
        try:
            snapshot = self.store.load_checkpoint(path=path, meshes=self.meshes)
        except DamagedCheckpointError as error:
            damage = str(error)
        if damage := next(filter(None, self.team.exchange(_PLACE, damage)), None):
            raise DamagedCheckpointError(damage)
        if not isinstance(snapshot, Snapshot):
            raise CheckpointError(f"The store's load_checkpoint must return a Snapshot for {path}.")
        if (version := snapshot.internal.get("version")) != INTERNAL_VERSION:
            raise CheckpointError(
                f"{path} holds a position in format version {version}, and this traincore reads "
                f"version {INTERNAL_VERSION}. Upgrade traincore."
            )
        return snapshot

    def last_whole(self, checkpoints: Sequence[Checkpoint]) -> Origin:
        damage: dict[Path, str] = {}
        for checkpoint in reversed(checkpoints):
            try:
                snapshot = self.load(checkpoint.path)
            except DamagedCheckpointError as error:
                damage[checkpoint.path] = str(error)
                continue
            for found in damage.values():
                warn(f"{found} Using {checkpoint.path.name} instead.")
            return Origin(checkpoint, snapshot, True, [c for c in checkpoints if c.path in damage])
        raise DamagedCheckpointError(
            "\n  ".join(["Every checkpoint of this run is damaged:", *damage.values()])
            + "\nRestore one from a copy, or move them all away to start from step 1."
        )


def choose_origin(
    folder: Path, resume: str | os.PathLike[str], finder: Finder | None, *, has_run: bool
) -> Origin | None:
    checkpoints = finder.list(folder) if finder else ()
    if resume == "never":
        if has_run or checkpoints:
            raise ConfigError(
                f'{folder} already holds a run, and resume="never". '
                'Choose another folder, and another mirror if it has one, or use resume="auto".'
            )
        return None
    if finder is not None and checkpoints:
        return finder.last_whole(checkpoints)
    if resume == "auto":
        return None
    if finder is None:
        raise ConfigError(
            f"resume={os.fspath(resume)!r} needs a plugin that stores checkpoints, and none is on. "
            "Add 'checkpoint' to plugins=."
        )
    if resume == "must":
        raise ConfigError(
            f'{folder} has no checkpoint, and resume="must". '
            'Check the path, or use resume="auto" to start from step 1.'
        )
    return _from_elsewhere(finder, Path(resume).expanduser().absolute())


def _from_elsewhere(finder: Finder, path: Path) -> Origin:
    if not path.exists():
        raise ConfigError(
            f'resume= must be "auto", "never", "must" or the path of a checkpoint, '
            f"but there is nothing at {path}."
        )
    if (path / RUN_FILE).exists():
        if not (checkpoints := finder.list(path)):
            raise ConfigError(f"resume= names the run in {path}, which has no checkpoint.")
        return replace(finder.last_whole(checkpoints), is_own=False, damaged=())
    snapshot = finder.load(path)
    found = Checkpoint(
        path=path, step=snapshot.step, epoch=snapshot.epoch, metrics=snapshot.metrics
    )
    return Origin(found, snapshot, is_own=False)
