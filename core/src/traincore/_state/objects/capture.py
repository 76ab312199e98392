"""Turning an object's attributes into plain values."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import PosixPath, PurePosixPath
from types import ModuleType
from typing import Any

import numpy as np
import torch

from traincore._state import entries, generators
from traincore._state.objects.classes import is_namedtuple, is_ordinary, name_of
from traincore._state.objects.layout import (
    CLASS,
    DELETED,
    FACTORIES,
    KIND,
    LONG,
    MAPPINGS,
    ORIGINALS,
    SCALARS,
    SEQUENCES,
    STACKS,
    Subject,
    join,
)
from traincore._types.errors import StateError

_CONSTANTS = SCALARS | {
    *(complex, range, PosixPath, PurePosixPath),
    *(torch.device, torch.dtype, torch.Size),
}

Paths = Callable[[int], str]
"""Gives the path of a sequence's item, which most items never need."""


class ObjectCapture:
    """One walk over the object. The first also notes in the subject what it begins with."""

    def __init__(self, subject: Subject, *, is_first: bool = False) -> None:
        self._subject = subject
        self._is_first = is_first
        self._is_in_long = False
        self._original_ids = set(map(id, subject.originals.values()))
        self._paths = {id(subject.root): ""}
        self._visited: list[object] = []  # keeps each id in `_paths` taken
        self._originals: list[str] = []
        self._stacks: list[list[Any]] = []
        self._stack_numbers: dict[object, int] = {}
        self._rows: dict[int, tuple[int, int]] = {}

    def run(self) -> dict[str, Any]:
        state = self._attributes(self._subject.root, "")
        if self._stacks and not self._is_first:
            state[STACKS] = [_stack(rows) for rows in self._stacks]
        return state | {ORIGINALS: self._originals}

    def _value(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in _CONSTANTS or (isinstance(value, np.generic) and not value.dtype.hasobject):
            return value
        if kind is tuple or kind is frozenset:
            return self._sequence(value, path)
        if is_namedtuple(kind):
            items = [self._value(v, join(path, k)) for k, v in value._asdict().items()]
            return {KIND: "namedtuple", **self._tuple_class(kind), "items": items}
        if isinstance(value, Enum):
            if value.name not in kind.__members__:
                raise self._refusal(path, "it is a combination of flags")
            self._note_class(kind)
            return {KIND: "enum", CLASS: name_of(kind), "name": value.name}
        if isinstance(value, np.dtype) and not value.hasobject:
            return {KIND: "dtype", "example": np.empty(0, value)}
        if isinstance(value, type | ModuleType):
            return self._definition(value, path)
        if id(value) in self._paths:
            return {KIND: "same", "path": self._paths[id(value)]}
        if (self._is_in_long or id(value) in self._rows) and (key := self._stack_key(value)):
            return {KIND: "row", "at": self._row(value, key)}
        self._visit(value, path)
        return self._mutable(value, path)

    def _mutable(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in (torch.Tensor, torch.nn.Parameter, bytearray) or hasattr(kind, "device_mesh"):
            return value
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return np.asarray(value)
        if kind is np.ndarray and value.dtype == object:
            items = self._items(list(value.flat), lambda index: f"{path}[{index}]")
            return {KIND: "object_array", "shape": value.shape, "items": items}
        if kind in SEQUENCES.values():
            return self._sequence(value, path)
        if kind in MAPPINGS.values():
            return self._mapping(value, path)
        if is_generator(value):
            return {KIND: "generator", **_generator(value)}
        if entries.has_state_dict(value):
            return {KIND: "state_dict", **_own_state(value, self._subject.label(path))}
        if is_ordinary(kind) and not isinstance(value, torch.utils.data.DataLoader):
            self._note_class(kind)
            return {KIND: "object", CLASS: name_of(kind), **self._attributes(value, path)}
        raise self._refusal(path, f"it is a {kind.__qualname__}")

    def _attributes(self, thing: object, path: str) -> dict[str, Any]:
        found, first_names = self._subject.chosen(thing, path), self._subject.first_names
        if self._is_first and not self._is_in_long:
            first_names[path] = list(found)
        state = {name: self._value(value, join(path, name)) for name, value in found.items()}
        if deleted := [name for name in first_names.get(path, ()) if name not in found]:
            state[DELETED] = deleted
        return state

    def _sequence(self, value: Any, path: str) -> Any:
        kind = type(value)
        items = self._items(list(value), lambda index: f"{path}[{index}]")
        if kind in (list, tuple) and isinstance(items, list):
            return kind(items)
        return {KIND: kind.__name__, "items": items, "maxlen": getattr(value, "maxlen", None)}

    def _mapping(self, value: Any, path: str) -> Any:
        has_plain_keys = SCALARS.issuperset(map(type, value)) and KIND not in value
        if type(value) is dict and has_plain_keys and len(value) <= LONG:
            return {key: self._value(item, f"{path}[{key!r}]") for key, item in value.items()}
        state = {
            KIND: type(value).__name__,
            "keys": self._items(list(value), lambda index: f"{path}.keys()[{index}]"),
            "values": self._items(list(value.values()), lambda index: f"{path}.values()[{index}]"),
        }
        if isinstance(value, defaultdict):  # any other factory is taken from the live one
            factory = value.default_factory
            state["factory"] = next((k for k, v in FACTORIES.items() if v is factory), None)
        return state

    def _items(self, items: list[Any], paths: Paths) -> Any:
        if SCALARS.issuperset(map(type, items)):
            return items
        if len(items) <= LONG:
            return [self._value(item, paths(index)) for index, item in enumerate(items)]
        was_in_long, self._is_in_long = self._is_in_long, True
        groups = self._groups(items, paths)
        self._is_in_long = was_in_long
        return groups

    def _groups(self, items: Sequence[Any], paths: Paths) -> Any:
        """Items that are alike form a group, which notes their indices."""
        if SCALARS.issuperset(map(type, items)):
            return list(items)
        indices = defaultdict(list)
        for index, item in enumerate(items):
            indices[self._group_key(item)].append(index)
        groups = [
            {"indices": np.array(each), **self._group(key, items, each, paths)}
            for key, each in indices.items()
        ]
        return {"length": len(items), "groups": groups}

    def _group_key(self, item: Any) -> tuple[Any, ...]:
        if isinstance(item, tuple) and item and (type(item) is tuple or is_namedtuple(type(item))):
            return "columns", type(item), len(item)
        if isinstance(item, np.number | np.bool_):
            return "numbers", item.dtype
        key = self._stack_key(item)
        return ("rows", key) if key else ("items",)

    def _group(
        self, key: tuple[Any, ...], every: Sequence[Any], indices: list[int], paths: Paths
    ) -> dict[str, Any]:
        items = [every[index] for index in indices]
        match key:
            case "columns", kind, _:
                columns = [
                    self._groups(column, column_paths(paths, indices, number))
                    for number, column in enumerate(zip(*items, strict=True))
                ]
                return {"columns": columns, **({} if kind is tuple else self._tuple_class(kind))}
            case "numbers", dtype:
                return {"numbers": np.array(items, dtype)}
            case "rows", stack_key:
                return {"rows": np.array([self._row(item, stack_key) for item in items])}
        return {"items": [self._value(every[index], paths(index)) for index in indices]}

    def _stack_key(self, value: Any) -> object:
        """Equal for values that can be stacked. None for one that must be stored by itself."""
        if id(value) in self._paths or id(value) in self._original_ids:
            return None
        if type(value) is np.ndarray and value.flags.c_contiguous and not value.dtype.hasobject:
            return value.shape, value.dtype
        if type(value) is torch.Tensor and value.layout is torch.strided:
            is_plain = not (value.requires_grad or value.is_nested) and value.is_contiguous()
            return (value.device, value.shape, value.dtype) if is_plain else None
        return None

    def _row(self, value: Any, key: object) -> tuple[int, int]:
        """One step's next state is the following step's state, and is stored once."""
        if id(value) not in self._rows:
            number = self._stack_numbers.setdefault(key, len(self._stacks))
            if number == len(self._stacks):
                self._stacks.append([])
            self._rows[id(value)] = number, len(self._stacks[number])
            self._stacks[number].append(value)
        return self._rows[id(value)]

    def _definition(self, value: Any, path: str) -> dict[str, Any]:
        """A class or a module is not stored: the script sets it again."""
        if isinstance(value, type):
            self._note_class(value)
        if self._is_first:
            self._subject.originals[path] = value
        elif self._subject.originals.get(path) is not value:
            raise self._refusal(path, "it is a class or a module that was set during the run")
        return {KIND: "definition"}

    def _visit(self, value: object, path: str) -> None:
        self._paths[id(value)] = path
        self._visited.append(value)
        if self._is_first and not self._is_in_long:
            self._subject.originals[path] = value
        if self._subject.originals.get(path) is value:
            self._originals.append(path)

    def _tuple_class(self, kind: Any) -> dict[str, Any]:
        self._note_class(kind)
        return {CLASS: name_of(kind), "fields": kind._fields}

    def _note_class(self, kind: type) -> None:
        if self._is_first:
            self._subject.classes.add(kind)

    def _refusal(self, path: str, reason: str) -> StateError:
        attribute = path.partition("[")[0].removesuffix(".keys()").removesuffix(".values()")
        return StateError(
            f"{self._subject.label(path)} cannot be stored: {reason}, and checkpoints hold no "
            f"code. Leave it out with exclude=[{attribute!r}], or list the attributes to keep."
        )


def is_generator(value: object) -> bool:
    has_no_state = isinstance(value, random.SystemRandom)
    return isinstance(value, generators.GENERATOR_TYPES) and not has_no_state


def column_paths(paths: Paths, indices: Sequence[int], column: int) -> Paths:
    return lambda row: f"{paths(indices[row])}[{column}]"


def _generator(value: Any) -> dict[str, Any]:
    kind = next(each for each in generators.GENERATOR_TYPES if isinstance(value, each))
    device = str(value.device) if kind is torch.Generator else None
    family = "torch" if device else kind.__name__
    return {"family": family, "device": device, "state": generators.get_state(value)}


def _own_state(value: object, label: str) -> dict[str, Any]:
    layers = value.named_modules() if isinstance(value, torch.nn.Module) else ()
    return {
        CLASS: name_of(type(value)),
        "state": entries.capture({label: value})[label],
        "eval_mode": [name for name, layer in layers if not layer.training],
    }


def _stack(rows: list[Any]) -> Any:
    return torch.stack(rows) if isinstance(rows[0], torch.Tensor) else np.array(rows)
