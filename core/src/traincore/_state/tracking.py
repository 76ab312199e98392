"""What the run has done to one entry that the entry's contents do not show."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from traincore._state import (
    entries,
    metrics,
    modules,
    optimizers,
    param_groups,
    pruning,
    schedulers,
)
from traincore._state.module_attributes.tracker import AttributeTracker
from traincore._state.tensor_flags import FlagTracker, set_flags
from traincore._state.views import EntryView, view_of

DETAILS = ("eval_mode", "requires_grad", "attributes", "groups", *entries.LOADING_DETAILS)
"""The keys under which a checkpoint has such details, each a mapping by the entry's name."""


class EntryTracker:
    """Follows one entry from the moment that it joins the run, before anything is restored."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing
        layers, parameters, buffers = view_of(thing)
        self._flags = FlagTracker(parameters, buffers)
        self._pruned_at_entry = set(pruning.pruned_keys(parameters, buffers))
        self._attributes = AttributeTracker(layers)
        self._is_optimizer = optimizers.is_optimizer(thing)
        self.first_groups = param_groups.groups_of(thing) if self._is_optimizer else []
        self._had_changed_groups = False

    def before_training(self) -> None:
        layers, parameters, _ = view_of(self._thing)
        self._flags.before_training(parameters)
        self._attributes.before_training(layers)

    def capture(self, view: EntryView, names: Mapping[int, str]) -> dict[str, Any]:
        """The details that apply, by key. `names` has the names of tensors, by id."""
        thing = self._thing
        if self._is_optimizer:
            first, was_changed = self.first_groups, self._had_changed_groups
            return {
                "groups": param_groups.layout_of(thing, first, names, was_changed=was_changed),
                "parameter_dtypes": optimizers.parameter_dtypes(thing),
            }
        layers, parameters, buffers = view
        pruned = pruning.pruned_keys(parameters, buffers)
        details = {
            "pruned": [key for key in pruned if key not in self._pruned_at_entry],
            "eval_mode": modules.in_eval_mode(layers),
            "requires_grad": self._flags.changed_flags(parameters),
            "dtypes": self._flags.changed_dtypes(parameters, buffers),
            "attributes": self._attributes.capture(layers),
            "metrics": metrics.capture(metrics.parts_in(layers)),
            "functions": schedulers.is_scheduler(thing) and schedulers.function_indices(thing),
        }
        return {key: value for key, value in details.items() if value}

    def restore(self, details: Mapping[str, Any]) -> None:
        """Called once the entry's contents are loaded."""
        self._had_changed_groups = "removed" in details.get("groups", ())
        if saved := details.get("attributes"):
            self._attributes.restore(modules.layers_in(self._thing), saved)

    def finish_restore(self, details: Mapping[str, Any], *, has_attributes: bool) -> None:
        """Undo what repeated code did, if the checkpoint tells which attributes had changed."""
        layers, parameters, _ = view_of(self._thing)
        if has_attributes:
            self._flags.undo_repeated_changes(parameters)
            self._attributes.undo_repeated_changes(layers)
        set_flags(parameters, details.get("requires_grad", {}))
        if isinstance(self._thing, nn.Module):
            modules.set_modes(self._thing, details.get("eval_mode", []))


def details_of(name: str, rest: Mapping[str, Any]) -> dict[str, Any]:
    return {key: rest[key][name] for key in DETAILS if name in rest.get(key, ())}
