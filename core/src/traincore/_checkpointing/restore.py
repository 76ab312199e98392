"""Restoring the state as a run is entered, on every rank from the same checkpoint."""

from dataclasses import replace

from traincore._checkpointing.resume_point import CheckpointReader, ResumePoint, find_resume_point
from traincore._checkpointing.snapshots import share_of
from traincore._folder.hparams import hparam_changes
from traincore._folder.run_file import RunInfo
from traincore._plugins.hooks import Hooks
from traincore._ranks.base import SingleProcess
from traincore._run.settings import Settings
from traincore._state.registry import StateRegistry
from traincore._state.trees import meshes_in
from traincore._utils.messages import warn


def restore(
    settings: Settings,
    store: Hooks | None,
    registry: StateRegistry,
    ranks: SingleProcess,
    earlier: RunInfo | None,
) -> ResumePoint | None:
    reader = CheckpointReader(store, ranks, meshes_in(registry.state)) if store else None
    origin = find_resume_point(
        settings.folder, settings.resume, reader, has_run=earlier is not None
    )
    if origin is None:
        if earlier is not None:
            warn(
                f"no checkpoint to resume from in {settings.folder}, so the run starts again from "
                "step 1. The earlier records stay in its history folder."
            )
        return None
    snapshot = share_of(origin.snapshot, ranks.rank, ranks.size)
    registry.restore(snapshot.state, snapshot.internal["kept"], origin.checkpoint.path)
    if changes := hparam_changes(snapshot.hparams, settings.hparams):
        warn("hparams differ from the checkpoint's:\n  " + "\n  ".join(changes))
    # From here on only the position is needed, and the files' memory can go.
    return replace(origin, snapshot=replace(snapshot, state={}))
