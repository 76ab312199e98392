"""Putting captured values back into an object. It visits them in the order of the capture."""

import random
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch

from traincore._state import entries, generators
from traincore._state.objects.capture import Paths, column_paths
from traincore._state.objects.classes import ClassFinder, attributes_of, empty_instance, name_of
from traincore._state.objects.layout import (
    CLASS,
    DELETED,
    FACTORIES,
    KIND,
    MAPPINGS,
    ORIGINALS,
    SCALARS,
    SEQUENCES,
    STACKS,
    Subject,
    join,
)
from traincore._state.trees import devices_in
from traincore._types.errors import StateError

_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
_ABSENT = object()


class ObjectRestore:
    """One load. Each method takes what is saved and what is live at a path, and returns what
    should stand there.
    """

    def __init__(self, subject: Subject, saved: Mapping[str, Any]) -> None:
        self._subject = subject
        self._saved = saved
        self._classes = ClassFinder(type(subject.root), subject.classes)
        self._kept_paths = set(saved.get(ORIGINALS, subject.originals))
        self._taken = {id(subject.root), *map(id, subject.originals.values())}
        self._restored: dict[str, Any] = {"": subject.root}
        self._stacks = [_unstack(each) for each in saved.get(STACKS, ())]

    def run(self) -> None:
        self._attributes(self._saved, self._subject.root, "")

    def _value(self, saved: Any, live: Any, path: str) -> Any:
        if type(saved) in SCALARS:
            return saved
        if path in self._kept_paths:
            live = self._subject.originals.get(path, live)
        if isinstance(saved, torch.Tensor | np.ndarray | bytearray):
            is_in_place = path in self._kept_paths and _write(saved, live)
            return self._place(live if is_in_place else saved, path)
        if type(saved) in (list, tuple):
            saved = {KIND: type(saved).__name__, "items": saved}
        if not isinstance(saved, dict):
            return saved
        kind = saved.get(KIND, "dict")
        if kind in SEQUENCES:
            return self._sequence(saved, live, path)
        if kind in MAPPINGS:
            return self._mapping(saved, live, path)
        return self._other(kind, saved, live, path)

    def _other(self, kind: str, saved: Any, live: Any, path: str) -> Any:
        match kind:
            case "row":
                return self._stacks[saved["at"][0]][saved["at"][1]]
            case "same" if saved["path"] in self._restored:
                return self._restored[saved["path"]]
            case "namedtuple":
                fields = saved["fields"]
                items = self._items(saved["items"], live, lambda index: join(path, fields[index]))
                return tuple.__new__(self._class(saved, live, path), items)
            case "enum" if saved["name"] in (members := self._members(saved, live, path)):
                return members[saved["name"]]
            case "dtype":
                return saved["example"].dtype
            case "definition" if path in self._subject.originals:
                return self._subject.originals[path]
            case "object_array":
                return self._object_array(saved, live, path)
            case "generator":
                return self._generator(saved, live, path)
            case "state_dict":
                return self._own_state(saved, live, path)
            case "object":
                return self._object(saved, live, path)
        raise self._misfit(path, "refers to something that the object does not have")

    def _object(self, saved: Any, live: Any, path: str) -> Any:
        kind = self._class(saved, live, path)
        if issubclass(kind, Enum):
            raise self._misfit(path, "was not saved as an enum")
        if type(live) is kind and self._may_reuse(live, path):
            thing = live
        else:
            thing = empty_instance(kind)
            # The live attributes are needed where they are excluded, or have a `state_dict`.
            for name, value in attributes_of(live).items() if type(live) is kind else ():
                object.__setattr__(thing, name, value)
        self._attributes(saved, self._place(thing, path), path)
        return thing

    def _attributes(self, saved: Mapping[str, Any], thing: Any, path: str) -> None:
        subject = self._subject
        live = subject.chosen(thing, path)
        # A frozen dataclass refuses `setattr`, and a module keeps its buffers apart.
        setter: Any = torch.nn.Module if isinstance(thing, torch.nn.Module) else object
        for name, value in saved.items():
            is_named = bool(path) or subject.names is None or name in subject.names
            if is_named and not name.startswith("<") and join(path, name) not in subject.excluded:
                restored = self._value(value, live.get(name), join(path, name))
                if restored is not live.get(name, _ABSENT):
                    setter.__setattr__(thing, name, restored)
        # An attribute that was added to the script since the save keeps its first value.
        new_in_script = {*subject.first_names.get(path, ())} - {*saved.get(DELETED, ())}
        for name in live.keys() - saved.keys() - new_in_script:
            setter.__delattr__(thing, name)

    def _sequence(self, saved: Any, live: Any, path: str) -> Any:
        kind: Any = SEQUENCES[saved[KIND]]
        if kind in (tuple, frozenset):
            return kind(self._items(saved["items"], live, lambda index: f"{path}[{index}]"))
        maxlen = saved.get("maxlen")
        fits = type(live) is kind and getattr(live, "maxlen", None) == maxlen
        empty = deque(maxlen=maxlen) if kind is deque else kind()
        target = self._place(live if fits and self._may_reuse(live, path) else empty, path)
        items = self._items(saved["items"], live, lambda index: f"{path}[{index}]")
        target.clear()
        (target.update if kind is set else target.extend)(items)
        return target

    def _mapping(self, saved: Any, live: Any, path: str) -> Any:
        kind = MAPPINGS[saved.get(KIND, "dict")]
        old = dict(live) if isinstance(live, dict) else {}
        is_reused = type(live) is kind and self._may_reuse(live, path)
        target = self._place(live if is_reused else kind(), path)
        if KIND in saved:
            keys = self._items(saved["keys"], None, lambda index: f"{path}.keys()[{index}]")
            olds = [old.get(key) for key in keys]
            values = self._items(saved["values"], olds, lambda index: f"{path}.values()[{index}]")
        else:
            keys = list(saved)
            values = [self._value(saved[key], old.get(key), f"{path}[{key!r}]") for key in keys]
        if kind is defaultdict:
            if saved["factory"] is None and not isinstance(live, defaultdict):
                raise self._misfit(path, "is a defaultdict whose factory cannot be stored")
            target.default_factory = FACTORIES.get(saved["factory"]) or live.default_factory
        target.clear()
        for key, value in zip(keys, values, strict=True):
            target[key] = value
        return target

    def _object_array(self, saved: Any, live: Any, path: str) -> Any:
        is_like = isinstance(live, np.ndarray) and live.dtype == object
        is_reused = is_like and live.shape == saved["shape"] and self._may_reuse(live, path)
        target = self._place(live if is_reused else np.empty(saved["shape"], object), path)
        olds = list(live.flat) if is_like else None
        items = self._items(saved["items"], olds, lambda index: f"{path}[{index}]")
        for index, item in zip(np.ndindex(target.shape), items, strict=True):
            target[index] = item
        return target

    def _items(self, saved: Any, live: Any, paths: Paths) -> list[Any]:
        is_grouped = isinstance(saved, dict)
        if not is_grouped and SCALARS.issuperset(map(type, saved)):
            return list(saved)
        length = saved["length"] if is_grouped else len(saved)
        items = [*(live if isinstance(live, list | tuple | deque) else ()), *[None] * length]
        del items[length:]
        for group in saved["groups"] if is_grouped else [{"items": saved}]:
            indices = group["indices"].tolist() if is_grouped else range(length)
            for index, item in zip(indices, self._group(group, items, indices, paths), strict=True):
                items[index] = item
        return items

    def _group(self, group: Any, live: list[Any], indices: Sequence[int], paths: Paths) -> Any:
        if "numbers" in group:
            return list(group["numbers"])
        if "rows" in group:
            return [self._stacks[number][row] for number, row in group["rows"].tolist()]
        if "items" in group:
            pairs = zip(indices, group["items"], strict=True)
            return [self._value(item, live[index], paths(index)) for index, item in pairs]
        kind = self._class(group, live[indices[0]], paths(indices[0])) if CLASS in group else tuple
        columns = [
            self._items(column, None, column_paths(paths, indices, number))
            for number, column in enumerate(group["columns"])
        ]
        return [tuple.__new__(kind, row) for row in zip(*columns, strict=True)]

    def _generator(self, saved: Any, live: Any, path: str) -> Any:
        target = _new_generator(saved, live)
        if isinstance(live, type(target)) and self._may_reuse(live, path):
            target = live
        generators.set_state(target, saved["state"])
        return self._place(target, path)

    def _own_state(self, saved: Any, live: Any, path: str) -> Any:
        if not entries.has_state_dict(live):
            raise self._misfit(path, f"held a {saved[CLASS][1]}, which only the script can build")
        label, state = self._subject.label(path), saved["state"]
        entries.restore({label: live}, {label: state}, {label: devices_in(state)}, "what was saved")
        for name, layer in live.named_modules() if isinstance(live, torch.nn.Module) else ():
            layer.training = name not in saved["eval_mode"]
        return self._place(live, path)

    def _members(self, saved: Any, live: Any, path: str) -> Mapping[str, Any]:
        return getattr(self._class(saved, live, path), "__members__", {})

    def _class(self, saved: Any, live: Any, path: str) -> Any:
        name, fields = tuple(saved[CLASS]), saved.get("fields")
        if name_of(type(live)) == name and getattr(type(live), "_fields", None) == fields:
            return type(live)
        if (kind := self._classes.find((name[0], name[1]), fields)) is None:
            what = name[1] + (f"({', '.join(fields)})" if fields else "")
            raise StateError(
                f"{self._subject.label(path)} held a {what}, and loading imports nothing. Define "
                "that class before the run is entered, as a namedtuple or a dataclass, or beside "
                f"{type(self._subject.root).__name__}."
            )
        return kind

    def _may_reuse(self, live: object, path: str) -> bool:
        """A first value that the run replaced may be shared, such as a class's default."""
        is_kept = path in self._kept_paths and self._subject.originals.get(path) is live
        return is_kept or id(live) not in self._taken

    def _place(self, value: Any, path: str) -> Any:
        self._taken.add(id(value))
        self._restored[path] = value
        if path in self._kept_paths:
            self._subject.originals[path] = value
        return value

    def _misfit(self, path: str, problem: str) -> StateError:
        return StateError(
            f"{self._subject.label(path)} {problem}. Set it before the run is entered, "
            "or leave it out with exclude=."
        )


def _write(saved: Any, live: Any) -> bool:
    """Write the saved array into the live one. Returns False if it does not fit."""
    if isinstance(saved, bytearray):
        fits = isinstance(live, bytearray)
    else:
        kind = np.ndarray if isinstance(saved, np.ndarray) else torch.Tensor
        fits = isinstance(live, kind) and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    if fits and isinstance(saved, torch.Tensor):
        if fits := live.layout is torch.strided and (0 not in live.stride() or live.numel() < 2):
            with torch.inference_mode(live.is_inference()), torch.no_grad():
                live.copy_(saved)
    elif fits := fits and (isinstance(live, bytearray) or live.flags.writeable):
        live[slice(None) if isinstance(live, bytearray) else ...] = saved
    return fits


def _unstack(stack: Any) -> list[Any]:
    """Each row gets its own memory, or the last one in use would keep the whole stack."""
    if isinstance(stack, torch.Tensor):
        return [row.clone() for row in stack.unbind()]
    return [np.array(row, stack.dtype) for row in stack]


def _new_generator(saved: Any, live: Any) -> Any:
    if saved["family"] == "torch":
        return torch.Generator(live.device if type(live) is torch.Generator else saved["device"])
    if saved["family"] == "Random":
        return random.Random(0)
    bits = _BIT_GENERATORS[saved["state"]["bit_generator"]](0)
    return (np.random.Generator if saved["family"] == "Generator" else np.random.RandomState)(bits)
