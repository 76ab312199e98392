"""Judging a plugin's `state_dict`."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_PLAIN = (type(None), int, float, str, bytes, np.generic, np.ndarray, torch.Tensor)


def unstorable(state: object) -> list[str]:
    """The places that hold what a store need not be able to save."""
    return [
        f"{place} is a {type(leaf).__name__}"
        for place, leaf in _leaves(state)
        if not isinstance(leaf, _PLAIN)
    ]


def differences(first: object, second: object) -> list[str]:
    """The places at which two states differ. NaN equals NaN."""
    one, other = ({place: _spell(leaf) for place, leaf in _leaves(s)} for s in (first, second))
    return [place for place in one | other if one.get(place) != other.get(place)]


def _leaves(tree: Any, place: str = "state") -> Iterator[tuple[str, object]]:
    if isinstance(tree, set | frozenset):
        tree = sorted(tree, key=repr)
    if isinstance(tree, Mapping | list | tuple | deque):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(item, f"{place}[{key!r}]")
    else:
        yield place, tree


def _spell(leaf: object) -> str:
    return repr(leaf.tolist() if isinstance(leaf, np.ndarray | torch.Tensor) else leaf)
