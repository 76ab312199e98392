"""Tensors that a store did not save, because the script builds them the same at every start.

A loaded snapshot has a tensor on the meta device in the place of each, and a `complete` function.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from traincore._state import entries
from traincore._state.first_steps import undoing_first_steps

Complete = Callable[[str, Any, Callable[[], Any]], Any]


def completed(
    saved: Mapping[str, Any], chosen: Mapping[str, Any], complete: Complete | None
) -> Mapping[str, Any]:
    """What was saved, with the chosen entries' own tensors in place of the skipped ones."""
    if complete is None:
        return saved
    names = [name for name in chosen if name in saved]
    return {**saved, **{n: complete(n, saved[n], capturer(n, chosen[n])) for n in names}}


def capturer(name: str, thing: object) -> Callable[[], Any]:
    def capture() -> Any:
        with undoing_first_steps():
            return entries.capture({name: thing})[name]

    return capture


def without_skipped(tree: Any) -> Any:
    """A skipped tensor is left out of a dict, and is None anywhere else."""
    if isinstance(tree, dict):
        kept = tree.copy()
        for key, value in tree.items():
            if _is_skipped(value):
                del kept[key]
            else:
                kept[key] = without_skipped(value)
        return kept
    if type(tree) in (list, tuple):
        return type(tree)(map(without_skipped, tree))
    return None if _is_skipped(tree) else tree


def _is_skipped(value: object) -> bool:
    return type(value) is torch.Tensor and value.is_meta
