"""Restoring one rank's state from the checkpoint that a run resumes from."""

from dataclasses import replace
from functools import partial
from typing import Any

from traincore._checkpointing.on_change import OnChange
from traincore._checkpointing.resume_point import ResumePoint
from traincore._checkpointing.snapshots import saved_ranks
from traincore._ranks.base import SingleProcess
from traincore._ranks.parts import with_parts
from traincore._state.devices import on_own_devices
from traincore._state.registry import StateRegistry
from traincore._types.checkpoints import Snapshot
from traincore._values.means import merge_totals, totals_from_state, totals_to_state


def restore(
    point: ResumePoint, registry: StateRegistry, ranks: SingleProcess, on_change: OnChange
) -> ResumePoint:
    """Load the state in place. Returns the point with this rank's position, and no state."""
    snapshot = on_own_devices(_for_rank(point.snapshot, ranks.rank, ranks.size), registry.state)
    on_change.restore_and_compare(
        registry.state, partial(registry.restore, snapshot, point.checkpoint.path)
    )
    on_change.report_if_complete()
    return replace(point, snapshot=replace(snapshot, state={}, release=None))


def _for_rank(snapshot: Snapshot, rank: int, size: int) -> Snapshot:
    """The snapshot as this rank saved it. A rank that did not exist then gets rank 0's."""
    by_rank = [snapshot.internal, *snapshot.internal["other_ranks"]]
    own = dict(by_rank[rank if rank < len(by_rank) else 0])
    if rank >= len(by_rank):  # rank 0's generators would give it the same dropout masks
        own["kept"] = own["kept"] | {"generators": {}}
        blank: dict[str, Any] = {f"{kind}_generators": {} for kind in ("epoch", "pass", "gap")}
        own["loop"] = own["loop"] | {"trail": own["loop"]["trail"] | blank}
    if size != saved_ranks(snapshot) and not snapshot.ends_epoch:  # rank 0 takes all the means
        recorders = [each["loop"]["recorder"] for each in by_rank] if rank == 0 else []
        means = {
            key: merge_totals(*(totals_from_state(each, key) for each in recorders))
            for key in ("training", "between_passes")
        }
        own["loop"] = own["loop"] | {"recorder": own["loop"]["recorder"] | totals_to_state(means)}
    if "gradients" in own:
        shared = {name: by_rank[0]["gradients"][name] for name in own.get("shared_gradients", ())}
        own["gradients"] = own["gradients"] | shared
        own["other_ranks"] = [{**each, "gradients": {}} for each in by_rank[1:]]
    state = with_parts(snapshot.state, own.get("parts", {}))
    metrics = own.get("metrics", snapshot.metrics)  # a step's values are each rank's own
    return replace(snapshot, state=state, metrics=metrics, internal={**snapshot.internal, **own})
