"""Building a `Snapshot` from the loop's state, the user's state and the history's position."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from traincore._checkpointing.on_change import OnChange
from traincore._checkpointing.rank_saves import RankSaves
from traincore._checkpointing.step_watch import StepWatch
from traincore._ranks.base import SingleProcess
from traincore._sinks.dispatcher import RecordDispatcher
from traincore._state.registry import StateRegistry
from traincore._types.checkpoints import Snapshot

INTERNAL_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class LoopState:
    """The loop at a boundary, as plain values."""

    step: int = 0
    epoch: int = 0
    ends_epoch: bool = False
    metrics: Mapping[str, float]
    saved: Mapping[str, Any]
    """What the loop needs to resume: its counters, its loaders' positions and its means."""


@dataclass(frozen=True, kw_only=True)
class SnapshotBuilder:
    """Builds the snapshots of one attempt."""

    registry: StateRegistry
    ranks: SingleProcess
    rank_saves: RankSaves
    run_id: str
    attempt: int
    on_change: OnChange
    watch: StepWatch
    dispatcher: RecordDispatcher | None
    """None on every rank but 0."""

    def build(self, loop: LoopState) -> Snapshot:
        """Every rank calls this."""
        self.on_change.report()
        snapshot = local_snapshot(self.registry, loop, self.on_change.hparams_in_force())
        snapshot = replace(
            snapshot, internal={**snapshot.internal, "settings": self.on_change.state_dict()}
        )
        pending = self.watch.at_save(snapshot.state, ends_epoch=loop.ends_epoch)
        internal = {"version": INTERNAL_VERSION, **snapshot.internal, "other_ranks": []}
        internal["gradients"] = pending
        snapshot = self.rank_saves.divide(replace(snapshot, internal=internal), self.registry.state)
        if self.dispatcher is not None:
            place = {"attempt": self.attempt, "last_record": self.dispatcher.last_number}
            snapshot = replace(
                snapshot,
                internal={**snapshot.internal, **place},
                wait_for_history=self.dispatcher.sync_later(),
            )
        return replace(snapshot, run_id=self.run_id)


def local_snapshot(
    registry: StateRegistry, loop: LoopState, hparams: Mapping[str, Any]
) -> Snapshot:
    """This rank's state, with the live tensors."""
    state, kept = registry.capture()
    return Snapshot(
        run_id="",
        step=loop.step,
        epoch=loop.epoch,
        ends_epoch=loop.ends_epoch,
        metrics=loop.metrics,
        hparams=dict(hparams),
        state=state,
        internal={"kept": kept, "loop": loop.saved},
    )
