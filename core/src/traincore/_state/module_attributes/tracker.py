"""The plain attributes and non-persistent buffers of a module that the run has changed.

The attributes are observed when the module joins the run, and again when training begins. One that
differs from the second observation was changed by training, and a resume always restores it. One
that changed only between the two belongs to the script's set-up, which runs again on a resume: it
is restored only if the script does not set it this time.
"""

from collections.abc import Iterator, Mapping
from enum import Enum
from operator import is_
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from traincore._compat import metrics as compat_metrics
from traincore._compat import modules as compat
from traincore._state.module_attributes import values
from traincore._state.module_attributes.budget import AttributeChange, mark_unsaved
from traincore._state.module_attributes.values import ABSENT, Observed
from traincore._state.modules import Layers, parameters_in
from traincore._state.trees import copy_tree, devices_in

ByLayer = Mapping[str, Mapping[str, Any]]
"""Something for each attribute, by the layer's prefix and the attribute's name."""

# A child that is made during the run counts as a cache: a flag may say that it is there.
_CHILDREN = "<children>"


class AttributeTracker:
    """Finds, saves and restores the changed attributes of one module and its layers."""

    def __init__(self, layers: Layers) -> None:
        self._at_entry = {prefix: _observe(layer) for prefix, layer in layers.items()}
        self._at_training = self._at_entry
        # Most layers hold nothing that can change in place, and need only a quick look.
        self._quick_looks = {
            prefix: compat.attribute_objects(layer)
            for prefix, layer in layers.items()
            if not compat.has_unsaved_buffers(layer)
            and not any(map(values.shows_changes_in_place, self._at_entry[prefix].values()))
        }
        self._saved: ByLayer = {}  # by the attempt before

    def before_training(self, layers: Layers) -> None:
        for prefix, name, record in self._saved_records(layers, is_setup=True):
            now = _attributes(layers[prefix]).get(name, ABSENT)
            if values.is_unchanged(_find(self._at_entry, prefix, name), now):
                self._set(layers[prefix], prefix, name, record)
        changed = self._maybe_changed(layers)
        self._at_training = self._at_entry | {k: _observe(layers[k]) for k in changed}
        for prefix in changed:
            self._quick_looks.pop(prefix, None)

    def capture(self, layers: Layers) -> ByLayer:
        """A record for each changed attribute, or None for one that is left out."""
        saved: dict[str, dict[str, Any]] = {}
        for change in self._changes(layers):
            record = _record(change, layers[change.layer]) if change.is_saved else None
            saved.setdefault(change.layer, {})[change.name] = record
        return saved

    def restore(self, layers: Layers, saved: ByLayer) -> None:
        """Set what training had changed."""
        self._saved = saved
        for prefix, name, record in self._saved_records(layers, is_setup=False):
            self._set(layers[prefix], prefix, name, record)

    def undo_repeated_changes(self, layers: Layers) -> None:
        """Return to the checkpoint's values, after code that ran for a second time."""
        for change in self._changes(layers):
            prefix, name = change.layer, change.name
            was_left_out = _find(self._saved, prefix, name) is None
            value = values.earlier_value(_find(self._at_training, prefix, name))
            if change.is_saved and not (change.is_setup or was_left_out or value is ABSENT):
                record = {"value": value, "in_place": change.in_place, "devices": devices_in(value)}
                self._set(layers[prefix], prefix, name, record)
        self.restore(layers, self._saved)

    def _saved_records(self, layers: Layers, *, is_setup: bool) -> Iterator[tuple[str, str, Any]]:
        for prefix, records in self._saved.items():
            for name, record in records.items():
                if prefix in layers and record and record.get("is_setup", False) == is_setup:
                    yield prefix, name, record

    def _set(self, layer: nn.Module, prefix: str, name: str, record: Mapping[str, Any]) -> None:
        live = _attributes(layer).get(name, ABSENT)
        # An object that the module did not begin with may be a view of the user's data.
        observed = (_find(each, prefix, name) for each in (self._at_entry, self._at_training))
        is_original = any(values.is_same_object(each, live) for each in observed)
        own = copy_tree(record["value"], record.get("devices"))
        if record.get("is_enum"):
            own = getattr(type(live), "__members__", {}).get(own, live)
        value = values.merged(live, own, in_place=is_original and record.get("in_place", False))
        if value is not live:
            compat.set_attribute(layer, name, value, as_buffer=record.get("is_buffer", False))

    def _maybe_changed(self, layers: Layers) -> list[str]:
        def is_as_at_entry(prefix: str, layer: nn.Module) -> bool:
            before, now = self._quick_looks.get(prefix, ()), compat.attribute_objects(layer)
            return len(before) == len(now) and all(map(is_, before, now))

        return [k for k, v in layers.items() if k in self._saved or not is_as_at_entry(k, v)]

    def _changes(self, layers: Layers) -> list[AttributeChange]:
        by_layer = [self._changes_in(each, layers[each]) for each in self._maybe_changed(layers)]
        mark_unsaved(by_layer, lambda: _parameter_bytes(layers))
        return [change for found in by_layer for change in found]

    def _changes_in(self, prefix: str, layer: nn.Module) -> list[AttributeChange]:
        now, saved = _attributes(layer), self._saved.get(prefix, {})
        at_entry, at_training = self._at_entry.get(prefix, {}), self._at_training.get(prefix, {})
        changes = []
        for name, value in now.items():
            first, second = at_entry.get(name, ABSENT), at_training.get(name, ABSENT)
            if first is value and second is value and name not in saved:
                continue
            was_trained = bool(saved.get(name)) and not saved[name].get("is_setup")
            is_setup = not was_trained and values.is_unchanged(second, value)
            if not (is_setup and values.is_unchanged(first, value)):
                in_place = values.is_same_object(first if is_setup else second, value)
                in_place &= not was_trained or saved[name].get("in_place", False)
                value = ABSENT if name == _CHILDREN else value
                is_late = _is_built_late(first, value)
                changes.append(AttributeChange(prefix, name, value, is_setup, in_place, is_late))
        return changes


def _attributes(layer: nn.Module) -> dict[str, Any]:
    found = compat.own_attributes(layer)
    found[_CHILDREN] = len(compat.children(layer))
    if compat_metrics.is_part(layer):  # `metrics` saves their states, whatever the size
        internal = compat_metrics.internal_names(layer)
        return {name: value for name, value in found.items() if name not in internal}
    return found


def _observe(layer: nn.Module) -> dict[str, Any]:
    return {name: values.observe(value) for name, value in _attributes(layer).items()}


def _find(by_layer: ByLayer, prefix: str, name: str) -> Any:
    return by_layer.get(prefix, {}).get(name, ABSENT)


def _is_built_late(observed: Any, now: Any) -> bool:
    if observed is None or observed is ABSENT:
        return type(now) not in (int, float)
    return type(observed) is Observed and observed.shape != values.shape_of(now)


def _parameter_bytes(layers: Layers) -> int:
    return sum(p.numel() * p.itemsize for p in parameters_in(layers).values() if not is_lazy(p))


def _record(change: AttributeChange, layer: nn.Module) -> dict[str, Any]:
    is_enum = issubclass(type(change.value), Enum)
    value = change.value.name if is_enum else values.copy_of(change.value)
    facts = {
        "is_enum": is_enum,
        "is_setup": change.is_setup,
        "in_place": change.in_place,
        "is_buffer": compat.is_buffer(layer, change.name),
        "devices": devices_in(change.value),
    }
    return {"value": value} | {k: v for k, v in facts.items() if v}
