"""A live run as a `Snapshot`, and one rank's share of a loaded one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from traincore._checkpointing.resume_point import INTERNAL_VERSION
from traincore._loop.loop import Loop
from traincore._ranks.base import SingleProcess
from traincore._ranks.parts import own_parts, with_parts
from traincore._run.settings import Settings
from traincore._state.registry import StateRegistry
from traincore._state.trees import copy_tree, has_shards
from traincore._types.checkpoints import Snapshot
from traincore._types.errors import StateError
from traincore._types.position import Position
from traincore._values.means import merge_totals


def trial_snapshot(
    registry: StateRegistry, position: Position, hparams: Mapping[str, Any]
) -> Snapshot:
    """The state as it is before the run starts, for a store to check."""
    state, kept = registry.capture()
    return Snapshot(
        run_id="",
        step=position.step,
        epoch=position.epoch,
        ends_epoch=False,
        metrics={},
        hparams=hparams,
        state=state,
        internal={"kept": kept},
    )


def check_shards(snapshot: Snapshot, settings: Settings, ranks: SingleProcess) -> None:
    """Raise `StateError` if the state is sharded and the store cannot save that."""
    assert settings.store is not None
    if ranks.size > 1 and has_shards(snapshot.state) and "save_shards" not in settings.store.hooks:
        raise StateError(
            f"The state is sharded, and the store {settings.store.name!r} has no save_shards. "
            "Use the store 'checkpoint'."
        )


def take_snapshot(loop: Loop, ranks: SingleProcess, *, ends_epoch: bool) -> Snapshot:
    """Every rank calls this. Rank 0's result holds what the others have of their own."""
    loop.recorder.reset_metric_objects()
    snapshot = trial_snapshot(loop.registry, loop.position, dict(loop.run.hparams))
    internal = {**snapshot.internal, "loop": loop.state_dict(ends_epoch=ends_epoch)}
    others = []
    if ranks.size > 1:
        parts = own_parts(ranks, loop.registry.state, snapshot.state, ranks.synced_parameters)
        share = copy_tree(internal) | {"parts": parts} if ranks.rank else {}
        others = ranks.gather("a checkpoint", share)[1:]
    return replace(
        snapshot,
        run_id=loop.run.id,
        ends_epoch=ends_epoch,
        metrics=dict(loop.recorder.metrics),
        internal={"version": INTERNAL_VERSION, **internal, "other_ranks": others},
    )


def saved_ranks(snapshot: Snapshot) -> int:
    return 1 + len(snapshot.internal["other_ranks"])


def share_of(snapshot: Snapshot, rank: int, size: int) -> Snapshot:
    """The snapshot as one rank saved it, or the nearest to that if the ranks are not the same."""
    shares = [snapshot.internal, *snapshot.internal["other_ranks"]]
    share = dict(shares[rank if rank < len(shares) else 0])
    if rank >= len(shares):  # rank 0's generators would give it the same dropout masks
        share["kept"] = share["kept"] | {"generators": {}}
        progress = share["loop"]["trail"] | {"epoch_generators": {}, "pass_generators": {}}
        share["loop"] = share["loop"] | {"trail": progress}
    if size != len(shares) and not snapshot.ends_epoch:
        recorders = [each["loop"]["recorder"] for each in shares] if rank == 0 else []
        means = {
            k: merge_totals(*(r[k] for r in recorders)) for k in ("training", "between_passes")
        }
        share["loop"] = share["loop"] | {"recorder": share["loop"]["recorder"] | means}
    state = with_parts(snapshot.state, share.get("parts", {}))
    return replace(snapshot, state=state, internal={**snapshot.internal, **share})
