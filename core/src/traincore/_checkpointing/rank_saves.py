"""Dividing a save among the ranks.

Rank 0 saves what is replicated. Each rank writes its shards, and what is its own. If the store or
the filesystem does not allow the latter, rank 0 gathers it.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from traincore._compat.ddp import replaces_dtensor
from traincore._plugins.plugin import Plugin
from traincore._ranks.agreement import equal_on_all_ranks, on_every_rank
from traincore._ranks.base import SingleProcess
from traincore._ranks.parts import OwnParts, StateComparison
from traincore._ranks.shared_folder import ranks_without
from traincore._state.checksums import checksum
from traincore._state.layout import Layout
from traincore._state.members import Members
from traincore._state.row_shards import name_of
from traincore._state.trees import copy_tree, has_shards
from traincore._types.checkpoints import Snapshot
from traincore._types.errors import StateError
from traincore._unsaved import gradients
from traincore._unsaved.gradients import Gradients

_START, _SAVE = "the start of the run", "a checkpoint"


class _HeldGradients:
    """This rank's pending gradients: the names of the sharded ones, and the others' checksums."""

    def __init__(self, pending: Gradients) -> None:
        self.pending = pending
        self.sharded = [name for name, each in pending.items() if gradients.is_sharded(each)]
        self.sums = {n: checksum(g) for n, g in pending.items() if not gradients.is_sharded(g)}


class RankSaves:
    """Every rank calls each method, in step."""

    def __init__(self, ranks: SingleProcess, as_built: Layout) -> None:
        self.has_own_files = False
        """Whether each rank writes its own state."""
        self._ranks = ranks
        self._layout = as_built.checksums() if ranks.size > 1 else {}
        self._obstacle = ""
        self._can_write_shards = False

    def prepare(
        self, store: Plugin, folder: Path, trial: Snapshot, live: Mapping[str, Any]
    ) -> None:
        """Choose how to save, and raise `StateError` if this state cannot be saved either way."""
        if self._ranks.size == 1:
            return
        on_every_rank(self._ranks, _START, lambda: _refuse_ddp_over_shards(live))
        self._ranks.ddp.note_contents(live, trial.state)
        self._can_write_shards = "save_shards" in store.hooks
        if not self._can_write_shards or not getattr(store.instance, "saves_own_state", False):
            lacks = "saves_own_state" if self._can_write_shards else "save_shards"
            self._obstacle = f"the store {store.name!r} has no {lacks}. Use the store 'checkpoint'"
        elif blind := ranks_without(folder, self._ranks):
            self._can_write_shards = False
            self._obstacle = f"rank {blind[0]} cannot see {folder}. Put it on a shared filesystem"
        else:
            self.has_own_files = True
            return
        parts = StateComparison(self._ranks, _START, live, trial.state).own_parts()
        on_every_rank(self._ranks, _START, lambda: self._check_can_gather(parts, live))

    def divide(self, snapshot: Snapshot, live: Mapping[str, Any]) -> Snapshot:
        """This rank's snapshot as the store is to get it."""
        if (ranks := self._ranks).size == 1:
            return snapshot
        layout = Layout(live, snapshot.state)
        has_slices = bool(layout.slices or layout.partitioned)
        comparison = StateComparison(ranks, _SAVE, live, snapshot.state)
        held = _HeldGradients(snapshot.internal["gradients"])
        # Most ranks hold the same as rank 0, or shards of it. Then this is the only exchange.
        same_state, same_gradients = equal_on_all_ranks(
            ranks, _SAVE, (comparison.digests, has_slices), (held.sharded, held.sums)
        )
        parts = comparison.own_parts(has_equal_digests=same_state)
        pending, shared = self._share_gradients(held, live, are_equal=same_gradients)
        internal = {
            **snapshot.internal,
            "gradients": pending,
            "layout": self._layout,
            "slices": {name: tuple(held) for name, held in layout.slices.items()},
            "partitioned": layout.partitioned,
        }
        own = internal | {
            "gradients": {name: each for name, each in pending.items() if name not in shared},
            "shared_gradients": shared,
            "metrics": dict(snapshot.metrics),
            "parameters": parts.parameters,
        }
        gathered = None
        if not self.has_own_files:
            self._check_can_gather(parts, live)
            gathered = copy_tree(own) | {"parts": parts.to_gather(live)} if ranks.rank else None
        values = set(parts.differing).difference(parts.parameters)
        own_entries = {
            path[0]
            for path in values
            if not _is_trained(live[path[0]]) and name_of(path) not in layout.slices
        }
        report = parts.is_split or has_slices, own_entries, gathered
        are_reports_equal = parts.is_unanimous and self.has_own_files
        reports = [report] if are_reports_equal else ranks.gather(_SAVE, report)
        if ranks.rank and self.has_own_files:
            own["shared"] = parts.shared
            return replace(snapshot, own_state=parts.own_state(), internal=own)
        internal |= {
            "ranks": ranks.size,
            "is_split": any(is_split for is_split, _, _ in reports),
            "own_entries": sorted({name for _, names, _ in reports for name in names}),
            "other_ranks": [each for _, _, each in reports if each is not None],
        }
        return replace(snapshot, internal=internal)

    def _check_can_gather(self, parts: OwnParts, live: Mapping[str, Any]) -> None:
        sliced = (name.partition(".")[0] for name in Layout(live, parts.contents).slices)
        names = {*parts.not_to_gather(live), *sliced}
        if not self._can_write_shards:
            names |= {name for name, contents in parts.contents.items() if has_shards(contents)}
        if names:
            raise StateError(
                f"The state is sharded or split over the ranks ({', '.join(sorted(names))}), "
                f"and {self._obstacle}."
            )

    def _share_gradients(
        self, held: _HeldGradients, live: Mapping[str, Any], *, are_equal: bool
    ) -> tuple[Gradients, list[str]]:
        """This rank's gradients, and the names of those that it takes from rank 0's.

        Every rank stores its shards of a sharded gradient that any rank needs. Of the other
        gradients it stores only those that differ from rank 0's, as they do under `no_sync`.
        """
        ranks, sharded, sums = self._ranks, held.sharded, held.sums
        by_rank = [(sharded, sums)]
        if not are_equal:
            by_rank = ranks.exchange(_SAVE, (sharded, {} if ranks.rank else sums))
        firsts = by_rank[0][1]
        if needed := {name for names, _ in by_rank for name in names}:
            tensors = Members(live).trained_tensors()
            sharded = sorted(name for name in needed if gradients.is_sharded(tensors.get(name)))
        shared = {n for n in sums if sums[n] == firsts.get(n) and n not in needed}
        shared.update(() if self.has_own_files else sharded)
        shards = gradients.of_parameters(live, sharded) if sharded else {}
        return held.pending | shards, sorted(shared)


def _refuse_ddp_over_shards(live: Mapping[str, Any]) -> None:
    for name, tensor in Members(live).trained_tensors().items():
        if replaces_dtensor(tensor):
            raise StateError(
                f"{name} cannot be saved: DistributedDataParallel over tensor parallelism takes it "
                "out of the model's state_dict. Use fully_shard in place of that wrapper."
            )


def _is_trained(thing: object) -> bool:
    """A module's own values are buffers, such as running means, which any rank may start from."""
    return isinstance(thing, nn.Module) or hasattr(thing, "param_groups")
