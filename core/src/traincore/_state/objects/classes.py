"""Which objects are no more than their attributes, and finding a saved object's class again."""

import struct
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

ClassName = tuple[str, str]
"""A class's module and qualified name."""

_NAMESPACES = (Namespace, SimpleNamespace)
_POINTER_BYTES = struct.calcsize("P")


def name_of(kind: type) -> ClassName:
    return kind.__module__, kind.__qualname__


def is_namedtuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def is_ordinary(kind: type) -> bool:
    """Whether attributes are all that an instance has. A lock, a logger or a `Run` has more."""
    if kind in _NAMESPACES:
        return True
    package = kind.__module__.partition(".")[0]
    if (package in sys.stdlib_module_names or package == "traincore") and not is_dataclass(kind):
        return False
    # As in `object.__reduce__`: a larger instance has fields that only C code can see.
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    size = object.__basicsize__ + pointers * _POINTER_BYTES
    return kind.__basicsize__ <= size and not kind.__itemsize__


def attributes_of(thing: object) -> dict[str, Any]:
    """The instance's own attributes, with the slots that are set."""
    found = dict(getattr(thing, "__dict__", ()))
    for name, slot in _slots(type(thing)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(thing)
    return found


def empty_instance(kind: type) -> Any:
    """An instance with no attributes. None of the class's code runs."""
    return SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)


class ClassFinder:
    """Finds a class by its saved name, among those that the script has defined. It imports nothing.

    A checkpoint can name only a class that the object held at the start, a class from the object's
    own package, or a plain record: a namedtuple, a dataclass or an enum.
    """

    def __init__(self, root: type, held: set[type]) -> None:
        self._package = root.__module__.partition(".")[0]
        self._held = held
        self._found: dict[object, type | None] = {}

    def find(self, name: ClassName, fields: tuple[str, ...] | None = None) -> type | None:
        """`fields` are a namedtuple's. The module may differ, as when a script is imported."""
        if (name, fields) not in self._found:
            named = (kind for kind in _all_classes() if kind.__qualname__ == name[1])
            fitting = [kind for kind in named if self._may_make(kind, fields)]
            # The sort is stable, so a class that a notebook defined again is found at its newest.
            fitting.sort(key=lambda kind: (kind.__module__ == name[0], kind in self._held))
            self._found[name, fields] = fitting[-1] if fitting else None
        return self._found[name, fields]

    def _may_make(self, kind: Any, fields: tuple[str, ...] | None) -> bool:
        if fields is not None:
            return is_namedtuple(kind) and kind._fields == fields
        if issubclass(kind, Enum) or kind in _NAMESPACES:
            return True
        is_known = kind in self._held or kind.__module__.partition(".")[0] == self._package
        is_record = is_dataclass(kind) and not hasattr(kind, "__del__")
        return (is_known or is_record) and is_ordinary(kind)


def _all_classes() -> Iterator[type]:
    classes: list[type] = [object]
    seen = {id(object)}
    for kind in classes:
        yield kind
        subclasses: list[type] = type.__subclasses__(kind)
        classes += (each for each in subclasses if id(each) not in seen)
        seen.update(map(id, subclasses))


def _slots(kind: type) -> dict[str, Any]:
    members = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {k: v for each in members for k, v in each.items() if type(v) is MemberDescriptorType}
