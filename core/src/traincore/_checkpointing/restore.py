"""Restoring one rank's state from the checkpoint that a run resumes from."""

from dataclasses import replace
from functools import partial

from traincore._checkpointing.on_change import OnChange
from traincore._checkpointing.resume_point import ResumePoint
from traincore._state.devices import on_own_devices
from traincore._state.registry import StateRegistry


def restore(point: ResumePoint, registry: StateRegistry, on_change: OnChange) -> ResumePoint:
    """Load the state in place. Returns the point without the state."""
    snapshot = on_own_devices(point.snapshot, registry.state)
    on_change.restore_and_compare(
        registry.state, partial(registry.restore, snapshot, point.checkpoint.path)
    )
    on_change.report_if_complete()
    return replace(point, snapshot=replace(snapshot, state={}, release=None))
