"""Comparing and merging trees of settings: as made before, as made now, and as saved."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Path = tuple[Any, ...]

_LONGEST = 256  # a longer container is data, not a setting
_MAX_DEPTH = 8
_RATE = re.compile(r"(^|_)(lrs?|rates?|base_values)$", re.IGNORECASE)


def plain(value: Any, depth: int = 0) -> Any:
    """A copy that has only numbers, text and built-in containers. Anything else becomes None."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return plain(value.item()) if math.prod(value.shape) == 1 else None
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if not isinstance(value, Mapping | Sequence) or isinstance(value, bytes):
        return None
    if depth > _MAX_DEPTH or len(value) > _LONGEST:
        return None
    if isinstance(value, Mapping):
        keys = (key for key in value if type(key) in (int, float, str))
        items = {key: plain(value[key], depth + 1) for key in keys}
        return Counter(items) if isinstance(value, Counter) else items
    return (tuple if isinstance(value, tuple) else list)(plain(each, depth + 1) for each in value)


def is_equal(first: Any, second: Any) -> bool:
    return not any(differences(first, second))


def differences(old: Any, new: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """Each place that both plain trees have, with their values there, if those differ."""
    if type(old) is dict and type(new) is dict:
        for key in old:
            if key in new:
                yield from differences(old[key], new[key], (*path, key))
    elif _is_sequence(old) and _is_sequence(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, (*path, index))
    elif old != new and (old == old or new == new):  # NaN equals NaN
        yield path, old, new


def merge(old: Any, new: Any, saved: Any, key: object = None) -> Any:
    """`saved`, with the changes from `old` to `new`. What they do not touch is not copied.

    Where the run has changed a value too, a rate is scaled and anything else is replaced.
    """
    if is_equal(old, new):
        return saved
    if type(old) is dict and type(new) is dict and isinstance(saved, dict):
        shared = (each for each in saved if each in old and each in new)
        return saved | {each: merge(old[each], new[each], saved[each], each) for each in shared}
    if all(map(_is_sequence, (old, new, saved))) and len(old) == len(new) <= len(saved):
        merged = [merge(*each, key) for each in zip(old, new, saved, strict=False)]
        return (tuple if isinstance(saved, tuple) else list)([*merged, *saved[len(old) :]])
    now = plain(saved)
    if is_rate(key) and all(map(is_number, (old, new, now))) and old and now != old:
        return now * (new / old)
    return new


def value_at(tree: Any, path: Path) -> Any:
    """None if the tree has no such place."""
    for key in path:
        is_index = _is_sequence(tree) and isinstance(key, int) and key < len(tree)
        tree = tree[key] if is_index else tree.get(key) if isinstance(tree, Mapping) else None
    return tree


def with_value(tree: Any, path: Path, value: Any) -> Any:
    """A tree that has this value at a place that `tree` has. The rest is shared with `tree`."""
    if not path:
        return value
    inner = with_value(tree[path[0]], path[1:], value)
    if _is_sequence(tree):
        return type(tree)([*tree[: path[0]], inner, *tree[path[0] + 1 :]])
    copy = tree.copy()
    copy[path[0]] = inner
    return copy


def is_rate(name: object) -> bool:
    return isinstance(name, str) and _RATE.search(name) is not None


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple)
