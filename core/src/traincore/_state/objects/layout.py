"""What capturing and restoring agree on: the stored keys, and what the object began with."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from traincore._state.objects.classes import attributes_of

# No attribute can have one of these names.
KIND = "<kind>"
CLASS = "<class>"
DELETED = "<deleted>"  # the attributes that an object began with, and no longer has
ORIGINALS = "<originals>"  # the paths that still hold the value that they began with
STACKS = "<stacks>"  # the tensors and arrays of long containers, stacked by shape and dtype

LONG = 256
"""A container with more items is stored by columns, which is many times faster."""

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
SEQUENCES = {kind.__name__: kind for kind in (list, tuple, deque, set, frozenset)}
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set, Counter)}


@dataclass
class Subject:
    """The object, the attributes that were chosen, and what they held at the start."""

    root: object
    names: Sequence[str] | None
    excluded: frozenset[str]
    originals: dict[str, Any] = field(default_factory=dict)
    """The mutable values by path, but for those inside long containers."""
    first_names: dict[str, list[str]] = field(default_factory=dict)
    """The attributes' names, by the path of their object."""
    classes: set[type] = field(default_factory=set)

    def chosen(self, thing: object, path: str) -> dict[str, Any]:
        """The attributes of the root, or of an object inside it, that are state."""
        if path or self.names is None:
            found = attributes_of(thing)
        else:
            found = {name: getattr(thing, name) for name in self.names if hasattr(thing, name)}
        return {k: v for k, v in found.items() if join(path, k) not in self.excluded}

    def label(self, path: str) -> str:
        return join(type(self.root).__name__, path)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
