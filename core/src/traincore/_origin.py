"""Choosing where an attempt starts from. Nothing here changes the disk."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from traincore._checkpoints import Checkpoint, Snapshot
from traincore._errors import CheckpointError, ConfigError, DamagedCheckpointError
from traincore._folder import RUN_FILE, RunInfo
from traincore._history.lineage import Span, lineage
from traincore._messages import warn
from traincore._plugins.hooks import Hooks

Resume = str | os.PathLike[str]
INTERNAL_VERSION = 1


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


def choose_origin(
    folder: Path, resume: Resume, store: Hooks | None, earlier: RunInfo | None
) -> Origin | None:
    checkpoints = (store.list_checkpoints(folder=folder) if store else None) or ()
    if resume == "never":
        if earlier is not None or checkpoints:
            raise ConfigError(
                f'{folder} already holds a run, and resume="never". '
                'Choose another folder, or use resume="auto" to go on with it.'
            )
        return None
    if store is not None and checkpoints:
        return newest_whole(store, checkpoints)
    if resume == "auto":
        return None
    if store is None:
        raise ConfigError(
            f"resume={os.fspath(resume)!r} needs a plugin that stores checkpoints, and none is on. "
            "Add 'checkpoint' to plugins=."
        )
    if resume == "must":
        raise ConfigError(
            f'{folder} has no checkpoint, and resume="must". '
            'Check the path, or use resume="auto" to start from step 1.'
        )
    return _from_elsewhere(store, Path(resume).expanduser().absolute())


def newest_whole(store: Hooks, checkpoints: Sequence[Checkpoint]) -> Origin:
    damage: dict[Path, DamagedCheckpointError] = {}
    for checkpoint in reversed(checkpoints):
        try:
            snapshot = load_snapshot(store, checkpoint.path)
        except DamagedCheckpointError as error:
            damage[checkpoint.path] = error
            continue
        for found in damage.values():
            warn(f"{found} Using {checkpoint.path.name} instead.")
        return Origin(checkpoint, snapshot, True, [c for c in checkpoints if c.path in damage])
    raise DamagedCheckpointError(
        "Every checkpoint of this run is damaged:\n  "
        + "\n  ".join(map(str, damage.values()))
        + "\n"
        "Restore one from a copy, or move them all away to start from step 1."
    )


def load_snapshot(store: Hooks, path: Path) -> Snapshot:
    snapshot = store.load_checkpoint(path=path)
    if not isinstance(snapshot, Snapshot):
        raise CheckpointError(f"The store's load_checkpoint must return a Snapshot for {path}.")
    if (version := snapshot.internal.get("version")) != INTERNAL_VERSION:
        raise CheckpointError(
            f"{path} holds a position in format version {version}, and this traincore reads "
            f"version {INTERNAL_VERSION}. Upgrade traincore."
        )
    return snapshot


def _from_elsewhere(store: Hooks, path: Path) -> Origin:
    if not path.exists():
        raise ConfigError(
            f'resume= must be "auto", "never", "must" or the path of a checkpoint, '
            f"but there is nothing at {path}."
        )
    if (path / RUN_FILE).exists():
        if not (checkpoints := store.list_checkpoints(folder=path)):
            raise ConfigError(f"resume= names the run in {path}, which has no checkpoint.")
        theirs = newest_whole(store, checkpoints)
        return Origin(theirs.checkpoint, theirs.snapshot, is_own=False)
    snapshot = load_snapshot(store, path)
    found = Checkpoint(
        path=path, step=snapshot.step, epoch=snapshot.epoch, metrics=snapshot.metrics
    )
    return Origin(found, snapshot, is_own=False)
