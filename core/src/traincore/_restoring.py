"""Restoring the state as a run is entered, on every rank from the same checkpoint."""

from dataclasses import replace

from traincore._folder import RunInfo
from traincore._hparams import hparam_changes
from traincore._messages import warn
from traincore._origin import Finder, Origin, choose_origin
from traincore._plugins.hooks import Hooks
from traincore._ranks.team import Team
from traincore._settings import Settings
from traincore._snapshots import share_of
from traincore._state.keeper import Keeper
from traincore._state.trees import meshes_in


def restore(
    settings: Settings, store: Hooks | None, keeper: Keeper, team: Team, earlier: RunInfo | None
) -> Origin | None:
    finder = Finder(store, team, meshes_in(keeper.state)) if store else None
    origin = choose_origin(settings.folder, settings.resume, finder, has_run=earlier is not None)
    if origin is None:
        if earlier is not None:
            warn(
                f"no checkpoint to resume from in {settings.folder}, so the run starts again from "
                "step 1. The earlier records stay in its history folder."
            )
        return None
    snapshot = share_of(origin.snapshot, team.rank, team.size)
    keeper.restore(snapshot.state, snapshot.internal["kept"], origin.checkpoint.path)
    if changes := hparam_changes(snapshot.hparams, settings.hparams):
        warn("hparams differ from the checkpoint's:\n  " + "\n  ".join(changes))
    # From here on only the position is needed, and the files' memory can go.
    return replace(origin, snapshot=replace(snapshot, state={}))
