"""Schedulers whose `state_dict` holds live objects: another scheduler, the optimizer, a function.

Such an object is stored as `{HELD: its state}`, with None for one that has no state of its own
here. Loading puts the new scheduler's own object back in that place.
"""

import functools
import inspect
from collections import OrderedDict
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from traincore._state import configs
from traincore._state.optimizers import is_optimizer
from traincore._state.plain_values import SCALAR_TYPES

HELD = "traincore.held"
FUNCTIONS = "lr_lambdas"
"""The list in which `LambdaLR` and `MultiplicativeLR` keep a function for each group."""


def is_scheduler(thing: object) -> bool:
    """Whether it is one of torch's, or holds one or an optimizer, and no model."""
    if isinstance(thing, LRScheduler):
        return True
    if isinstance(thing, nn.Module) or is_optimizer(thing):
        return False
    held = set(map(type, getattr(thing, "__dict__", {}).values()))
    has_model = any(issubclass(kind, nn.Module) for kind in held)
    return not has_model and any(issubclass(kind, LRScheduler | Optimizer) for kind in held)


def capture(scheduler: Any) -> Any:
    return _stored(scheduler.state_dict(), (id(scheduler),))


def with_live_objects(scheduler: Any, saved: Any) -> Any:
    """What to pass to `load_state_dict`. The objects that it holds are restored on the way."""
    return _revived(scheduler.state_dict(), saved)


def function_indices(scheduler: Any) -> list[int]:
    """For each group, the first group that has the same function."""
    ids = list(map(id, _functions(scheduler)))
    return [ids.index(each) for each in ids]


def drop_repeated_functions(scheduler: Any, indices: list[int]) -> None:
    del _functions(scheduler)[len(indices) :]


def restore_functions(scheduler: Any, indices: list[int]) -> bool:
    """Give groups that were added their functions. Returns whether each group has one."""
    functions = _functions(scheduler)
    for index in indices[len(functions) :]:
        if index >= len(functions):
            return False
        functions.append(functions[index])
    return True


def _functions(scheduler: Any) -> list[Any]:
    inner = vars(scheduler).get("scheduler", scheduler)  # as in Accelerate's wrapper
    functions = getattr(inner, FUNCTIONS, None)
    return functions if isinstance(functions, list) else []


def _stored(value: Any, within: tuple[int, ...]) -> Any:
    if type(value) in SCALAR_TYPES:
        return value
    if id(value) in within or _is_reference(value):
        return {HELD: None}
    within = (*within, id(value))
    if type(value) in (dict, OrderedDict):
        return type(value)({key: _stored(item, within) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(_stored(item, within) for item in value)
    if hasattr(value, "state_dict") or callable(value) or is_scheduler(value):
        return {HELD: _stored(_state_of(value), within)}
    return value


def _revived(live: Any, saved: Any) -> Any:
    if type(saved) is dict and HELD in saved:
        if live is None:
            raise TypeError("it held an object in the checkpoint that it does not hold now")
        if saved[HELD] is not None:
            now = _state_of(live)
            state = configs.made_like(now, _revived(now, saved[HELD]), in_place=False)
            (live.load_state_dict if hasattr(live, "state_dict") else vars(live).update)(state)
        return live
    if type(saved) in (dict, OrderedDict):
        theirs = live if isinstance(live, dict) else {}
        return type(saved)({key: _revived(theirs.get(key), item) for key, item in saved.items()})
    if type(saved) in (list, tuple):
        items = [*(live if isinstance(live, list | tuple) else ()), *[None] * len(saved)]
        return type(saved)(_revived(*pair) for pair in zip(items, saved, strict=False))
    return saved


def _is_reference(value: Any) -> bool:
    """Whether it is code, or an optimizer, which is an entry of its own in the state."""
    is_code = inspect.isroutine(value) or isinstance(value, type | functools.partial)
    return is_code or is_optimizer(value)


def _state_of(value: Any) -> Any:
    return (
        value.state_dict() if hasattr(value, "state_dict") else dict(getattr(value, "__dict__", {}))
    )
