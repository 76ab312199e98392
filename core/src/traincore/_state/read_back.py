"""Reading the state back after a restore, to find what a `load_state_dict` dropped or changed."""

import re
import time
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn

from traincore._state import entries, schedulers
from traincore._state.comparison import Difference, Path, differences
from traincore._state.trees import is_distributed
from traincore._state.views import view_of

_MOST_PER_ENTRY = 1000
_PROCESS_NAME = re.compile(
    r"(^|[_.])(time|timestamp|clock|date|datetime|now|seconds|pid|host|hostname|at)$|elapsed"
)
# How near a number must be to a clock's reading to be taken for one, in seconds.
_CLOCKS = ((time.time, 86_400), (time.monotonic, 2), (time.perf_counter, 2))
_OUTCOMES = {"value": "has another value", "dtype": "has another dtype", "missing": "is missing"}


def unrestored(name: str, thing: Any, saved: Any, *, may_be_cast: bool) -> list[str]:
    """Where the entry's contents are not the saved ones, each as a phrase for the user."""
    if not _is_checked(thing):
        return []
    ignored = {"extra", "dtype"} if may_be_cast or isinstance(thing, nn.Module) else {"extra"}
    try:
        contents = entries.contents_of(thing)
        # All ranks make the same calls, whatever they find.
        second = [entries.contents_of(thing)] if is_distributed() else []
        every = (each for each in differences(saved, contents) if each.kind not in ignored)
        found = list(islice(filter(_is_state, every), _MOST_PER_ENTRY))
        # What differs between two calls of `state_dict` says nothing about the load.
        second = second or ([entries.contents_of(thing)] if found else [])
        unsteady = {each.path for each in differences(contents, second[0])} if found else set()
    except Exception:  # values that cannot be compared; a failing `state_dict` is named on saving
        return []
    return [
        f"{place(name, each.path)} {_OUTCOMES[each.kind]}"
        for each in found
        if not any(each.path[:depth] in unsteady for depth in range(len(each.path) + 1))
    ]


def is_any_module_cast(state: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """Whether the script has built a model in another dtype than it was saved in."""
    for name in state.keys() & saved.keys():
        stored = saved[name] if isinstance(saved[name], Mapping) else {"": saved[name]}
        for key, parameter in view_of(state[name]).parameters.items():
            if getattr(stored.get(key), "dtype", parameter.dtype) != parameter.dtype:
                return True
    return False


def place(name: str, path: Path) -> str:
    return f"state[{name!r}]" + "".join(f"[{key!r}]" for key in path)


def _is_checked(thing: Any) -> bool:
    """Only a `load_state_dict` can lose something. Some apply what they load at first use."""
    is_scaler = isinstance(thing, torch.amp.GradScaler)  # it is also off on another device
    return entries.has_state_dict(thing) and not is_scaler and not entries.is_loader(thing)


def _is_state(difference: Difference) -> bool:
    """False for a clock or a fact about the process, which is bound to differ."""
    path, found = difference.path, difference.found
    if path == (schedulers.FUNCTIONS,):  # repeated code may still add to it
        return False
    if isinstance(found, torch.Tensor) or difference.kind == "missing":
        return True
    if isinstance(found, int | float) and any(abs(found - now()) < near for now, near in _CLOCKS):
        return False
    return not any(isinstance(key, str) and _PROCESS_NAME.search(key) for key in path[-1:])
