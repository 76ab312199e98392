"""The leaves of an entry's contents: the smallest parts that one rank may hold as its own."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from traincore._state.comparison import Path
from traincore._state.plain_values import SCALAR_TYPES

_MAX_DEPTH = 8
_LONG = 64  # a longer list, such as a replay buffer, is one leaf


class Leaf(NamedTuple):
    """A value that is compared, saved and restored as a whole."""

    path: Path
    value: Any
    is_optimizer_state: bool


def leaves(tree: Any, path: Path = (), *, is_optimizer_state: bool = False) -> Iterator[Leaf]:
    if not _is_branch(tree) or len(path) >= _MAX_DEPTH or path[-1:] == ("param_groups",):
        yield Leaf(path, tree, is_optimizer_state)
        return
    is_optimizer = isinstance(tree, dict) and "param_groups" in tree
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        is_state = is_optimizer_state or (is_optimizer and key != "param_groups")
        yield from leaves(value, (*path, key), is_optimizer_state=is_state)


def value_at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def with_values(tree: Any, values: Mapping[Path, Any]) -> Any:
    """The tree with these values put in. Only the containers on the way to them are copied."""
    if () in values or not values:
        return values.get((), tree)
    by_key: dict[Any, dict[Path, Any]] = {}
    for path, value in values.items():
        by_key.setdefault(path[0], {})[path[1:]] = value
    result = list(tree) if isinstance(tree, tuple) else copy.copy(tree)
    for key, inner in by_key.items():
        result[key] = with_values(tree.get(key, {}) if isinstance(tree, dict) else tree[key], inner)
    return tuple(result) if isinstance(tree, tuple) else result


def _is_branch(tree: Any) -> bool:
    if isinstance(tree, dict):
        return not SCALAR_TYPES.issuperset(map(type, tree.values()))
    is_short = type(tree) in (list, tuple) and len(tree) <= _LONG
    return is_short and not SCALAR_TYPES.issuperset(map(type, tree))
