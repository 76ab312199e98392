"""Which changed attributes go into a checkpoint.

Large values are taken for caches or activations, and are left out. So is whatever seems to describe
such a cache: a module that is told that its missing cache is ready would fail.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from traincore._state.module_attributes.values import SMALL, shape_of
from traincore._state.plain_values import SCALAR_TYPES, stored_size
from traincore._state.trees import tensors_in

# What a module's attributes may add to a checkpoint, unless a hundredth of its parameters is more.
_BUDGET = SMALL
_LARGER_BUDGET = 1024 * 1024  # for arrays that were there from the start, as few caches are
_CACHE_NAME = re.compile(r"cache|(^|_)(len|length|size|shape)($|_)")
_COUNTER_NAME = re.compile(r"step|count|call|iter|epoch|seen|update|batches|forward")
_COMMON_WORDS = {"", "last", "prev", "current", "num"}


@dataclass
class AttributeChange:
    """One attribute of a layer that is not as it was."""

    layer: str
    name: str
    value: Any
    is_setup: bool
    """Whether it changed only before training began."""
    in_place: bool
    is_built_late: bool
    """Whether it began as nothing, or in another shape, as a cache does."""
    is_saved: bool = True


def mark_unsaved(by_layer: list[list[AttributeChange]], parameter_bytes: Callable[[], int]) -> None:
    """Clear `is_saved` of those that are left out."""
    _keep_to_budget([change for changes in by_layer for change in changes], parameter_bytes)
    for changes in by_layer:
        for cache in [each for each in changes if not each.is_saved]:
            if _is_activation(cache.value):
                continue  # no later step can rely on its being there
            lengths = {n for tensor in _tensors(cache.value) for n in shape_of(tensor) or ()}
            for change in changes:
                change.is_saved &= not _may_describe(change, cache, lengths)


def _keep_to_budget(changes: list[AttributeChange], parameter_bytes: Callable[[], int]) -> None:
    """Single numbers are always saved. The rest are taken smallest first."""
    sized = []
    for change in changes:
        if issubclass(type(change.value), Enum):  # it is saved by name
            continue
        shape = shape_of(change.value)
        size = stored_size(change.value, _BUDGET if shape is None else math.inf)
        if size == math.inf:
            change.is_saved = False
        elif type(change.value) not in SCALAR_TYPES and shape != ():
            sized.append((size, change))
    if sum(size for size, _ in sized) > _BUDGET:
        share = parameter_bytes() / 100
        left = {False: max(_BUDGET, share), True: max(_LARGER_BUDGET, share)}
        for size, change in sorted(sized, key=lambda each: each[0]):
            is_array = shape_of(change.value) is not None
            is_lasting = is_array and not (change.is_built_late or _is_activation(change.value))
            left[is_lasting] -= size
            change.is_saved = left[is_lasting] >= 0


def _may_describe(change: AttributeChange, cache: AttributeChange, lengths: set[int]) -> bool:
    """Whether the value may say that the cache is ready, or what it was built for."""
    if cache.is_setup and not change.is_setup:
        return False
    kind, name = type(change.value), change.name
    is_length = kind is int and change.value in lengths and not _COUNTER_NAME.search(name)
    shared_words = set(name.split("_")) & set(cache.name.split("_")) - _COMMON_WORDS
    is_named_so = bool(shared_words or _CACHE_NAME.search(name))
    return change.is_built_late or kind in (bool, tuple, torch.Size) or is_length or is_named_so


def _is_activation(value: Any) -> bool:
    return any(tensor.grad_fn is not None for tensor in _tensors(value))


def _tensors(value: Any) -> list[torch.Tensor]:
    with suppress(Exception):  # even `isinstance` raises for some objects, such as a dead proxy
        return list(tensors_in(value))
    return []
