"""The insides of torchmetrics, which is never imported here.

A "part" is one module of torchmetrics: a metric, a collection or a tracker. Its state does not
include that of the parts nested in it.
"""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

_GROUPS = ("_groups", "_groups_checked")
# Plain attributes that are state, although `metric_state` leaves them out.
_COUNTERS = (
    "_update_count",
    "_num_vals_seen",  # Running
    "min_val",  # MinMaxMetric
    "max_val",
    "_increment_called",  # MetricTracker
    "_state_is_copy",  # MetricCollection
    *_GROUPS,
)
_CACHES = ("_computed", "_forward_cache")
_INTERNALS = frozenset((*_COUNTERS, *_CACHES, "_defaults", "_device", "_dtype"))
_REDUCTIONS_THAT_MERGE = {"dim_zero_sum", "dim_zero_max", "dim_zero_min", "dim_zero_cat"}


def is_part(thing: object) -> bool:
    kind: type = type(thing)
    return _is_part_type(kind)


@functools.lru_cache(maxsize=1024)
def _is_part_type(kind: type) -> bool:
    library = sys.modules.get("torchmetrics")
    names = ("Metric", "MetricCollection", "MetricTracker")
    return library is not None and issubclass(kind, tuple(getattr(library, n) for n in names))


def state_names(part: Any) -> list[str]:
    """Those given to `add_state`, less the ones that a wrapper only passes on to its metric."""
    own = vars(part)
    return [name for name in own.get("_defaults", ()) if name in own]


def internal_names(part: Any) -> frozenset[str]:
    """The attributes that `get_state` covers, or that are no state."""
    return _INTERNALS.union(state_names(part))


def batch_result(metric: Any) -> Any:
    """What the metric returned when it was last called. `update` alone leaves None."""
    return getattr(metric, "_forward_cache", None)


def get_state(part: Any) -> dict[str, Any]:
    own = vars(part)
    values = {name: own[name] for name in state_names(part)}
    state = {
        "values": {name: list(v) if isinstance(v, list) else v for name, v in values.items()},
        "counters": {name: own[name] for name in _COUNTERS if name in own and name not in values},
    }
    return state | ({"length": len(part)} if "_increment_called" in own else {})


def fits(part: Any, state: Mapping[str, Any]) -> bool:
    """Whether the state came from a part that was built like this one."""
    defaults = {name: part._defaults[name] for name in state_names(part)}
    if defaults.keys() != state["values"].keys():
        return False
    if groups := state["counters"].get("_groups"):
        return {name for group in groups.values() for name in group} == set(part._modules)
    sums = (name for name in defaults if _reduction(part, name) == "dim_zero_sum")
    tables = (
        name for name in sums if getattr(defaults[name], "ndim", 0) and len(defaults[name]) > 1
    )
    return all(defaults[name].shape == state["values"][name].shape for name in tables)


def set_state(part: Any, state: Mapping[str, Any]) -> None:
    """The part keeps the objects in `state`. A tracker gains or loses nested parts."""
    if "length" in state:
        while len(part) < state["length"]:
            part.increment()
        while len(part) > state["length"]:
            part._modules.popitem()  # `del` would rename the tracker's base metric
    for name, value in _on_device(part, state["values"]).items():
        setattr(part, name, value)
    vars(part).update(state["counters"])
    _forget_results(part)


def merge_earlier(part: Any, state: Mapping[str, Any]) -> None:
    """Add the batches of `state` before those that the part has seen. Raises if it cannot."""
    values, counters = _on_device(part, state["values"]), state["counters"]
    if "min_val" in counters or not fits(part, state):
        raise TypeError(f"the states of {type(part).__name__} cannot be merged")
    if "_num_vals_seen" in counters:
        _merge_window(part, values, counters["_num_vals_seen"])
    elif counters.get("_groups_checked"):
        vars(part).update({name: counters[name] for name in _GROUPS})
    elif values:
        merges = all(_can_merge(part, name) for name in values)
        part._update_count += counters.get("_update_count", 0)
        # `merge_state` refuses all metrics that do not set `full_state_update = False`.
        (part._reduce_states if merges else part.merge_state)(values)
    _forget_results(part)


@contextmanager
def without_syncing(parts: Iterable[Any]) -> Iterator[None]:
    """Inside, `compute` uses this rank's state alone."""
    syncing = [part for part in parts if getattr(part, "_to_sync", False)]
    try:
        for part in syncing:
            part._to_sync = False
        yield
    finally:
        for part in syncing:
            part._to_sync = True


def _can_merge(part: Any, name: str) -> bool:
    is_list = isinstance(part._defaults[name], list)
    return is_list or _reduction(part, name) in _REDUCTIONS_THAT_MERGE


def _reduction(part: Any, name: str) -> str | None:
    return getattr(part._reductions[name], "__name__", None)


def _merge_window(part: Any, earlier: dict[str, Any], count: int) -> None:
    """`Running` keeps batch number n in the states that end with `_{n % window}`."""
    for name in part.base_metric._defaults:
        for slot in range(min(part._num_vals_seen, part.window)):
            earlier[f"{name}_{(count + slot) % part.window}"] = getattr(part, f"{name}_{slot}")
    for name, value in earlier.items():
        setattr(part, name, value)
    part._num_vals_seen += count


def _forget_results(part: Any) -> None:
    if "_computed" in vars(part):
        part._computed = None


def _on_device(part: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(value if part.compute_on_cpu else map(moved, value))
        return value.to(part.device) if isinstance(value, torch.Tensor) else value

    return {name: moved(value) for name, value in values.items()}
