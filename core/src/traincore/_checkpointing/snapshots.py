"""Building a `Snapshot` from the loop's state, the user's state and the history's position."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from traincore._checkpointing.on_change import OnChange
from traincore._checkpointing.step_watch import StepWatch
from traincore._ranks.base import SingleProcess
from traincore._ranks.parts import own_parts
from traincore._sinks.dispatcher import RecordDispatcher
from traincore._state.checksums import checksum
from traincore._state.registry import StateRegistry
from traincore._state.trees import copy_tree
from traincore._types.checkpoints import Snapshot
from traincore._unsaved import gradients
from traincore._unsaved.gradients import Gradients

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
    run_id: str
    attempt: int
    on_change: OnChange
    watch: StepWatch
    dispatcher: RecordDispatcher | None
    """None on every rank but 0."""

    def build(self, loop: LoopState) -> Snapshot:
        """Every rank calls this. Rank 0's result also holds what is the other ranks' own."""
        ranks = self.ranks
        self.on_change.report()
        snapshot = local_snapshot(self.registry, loop, self.on_change.hparams_in_force())
        snapshot = replace(
            snapshot, internal={**snapshot.internal, "settings": self.on_change.state_dict()}
        )
        pending = self.watch.at_save(snapshot.state, ends_epoch=loop.ends_epoch)
        others = []
        if ranks.size > 1:
            pending, own = self._share_gradients(pending)
            own["metrics"] = loop.metrics
            own["parts"] = own_parts(ranks, self.registry.state, snapshot.state)
            own = copy_tree(snapshot.internal) | own if ranks.rank else {}
            others = ranks.gather("a checkpoint", own)[1:]
        internal = {"version": INTERNAL_VERSION, **snapshot.internal, "other_ranks": others}
        internal["gradients"] = pending
        if self.dispatcher is not None:
            internal |= {"attempt": self.attempt, "last_record": self.dispatcher.last_number}
            snapshot = replace(snapshot, wait_for_history=self.dispatcher.sync().result)
        return replace(snapshot, run_id=self.run_id, internal=internal)

    def _share_gradients(self, pending: Gradients) -> tuple[Gradients, dict[str, Any]]:
        """What this rank's snapshot holds, and what rank 0's must hold for this rank.

        Every rank stores its shards of a sharded gradient that any rank needs. Of the other
        gradients it sends only those that differ from rank 0's, as they do under `no_sync`.
        """
        sharded = [name for name, each in pending.items() if gradients.is_sharded(each)]
        sums = {name: checksum(each) for name, each in pending.items() if name not in sharded}
        by_rank = self.ranks.exchange("a checkpoint", (sharded, sums))
        sharded = sorted({name for names, _ in by_rank for name in names})
        shared = {name for name in sums if sums[name] == by_rank[0][1].get(name)}.union(sharded)
        own = copy_tree({name: each for name, each in pending.items() if name not in shared})
        pending = pending | gradients.of_parameters(self.registry.state, sharded)
        return pending, {"gradients": own, "shared_gradients": sorted(shared)}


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


def saved_ranks(snapshot: Snapshot) -> int:
    """How many ranks saved it."""
    return 1 + len(snapshot.internal["other_ranks"])
