"""Finding the objects that set an optimizer's learning rates from a count of their own.

An optimizer does not know its schedulers, and `ReduceLROnPlateau` or a hand-written one leaves no
mark on it. Only the garbage collector can find them. After `gc.freeze()` it finds nothing.
"""

import dis
import gc
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from traincore._state.optimizers import wrapping_chain

_INCREMENT_LENGTH = 4  # instructions from the load to the store of `self.count = self.count + 1`


def find_rate_setters(optimizers: list[Any]) -> list[Any]:
    """It walks the whole heap twice, so call it seldom."""
    holders = gc.get_referrers(*(layer for each in optimizers for layer in wrapping_chain(each)))
    # An object refers to its attributes either directly or through its `__dict__`.
    dicts = [each for each in holders if type(each) is dict and "__builtins__" not in each]
    # This has `holders` in it, so adding it to that list would make a reference cycle.
    owners = gc.get_referrers(*dicts) if dicts else []
    return list({id(each): each for each in holders + owners if _is_rate_setter(each)}.values())


def counts_of(setter: Any) -> dict[str, Any]:
    """The attributes that tell how far a scheduler has come."""
    values = vars(setter)
    if isinstance(setter, LRScheduler):
        names = {"last_epoch"}
    else:
        names = {name for code in _methods_of(type(setter)) for name in _incremented_in(code)}
    return {name: values[name] for name in names if type(values.get(name)) in (int, float)}


def has_scheduler_interface(thing: object) -> bool:
    """A wrapper that poses as its optimizer, as Lightning's does, has the same methods."""
    kind, methods = type(thing), ("step", "state_dict", "load_state_dict")
    return not issubclass(kind, Optimizer) and all(hasattr(kind, name) for name in methods)


def _is_rate_setter(thing: object) -> bool:
    kind = type(thing)  # `isinstance` would run the code of lazy proxies
    if issubclass(kind, LRScheduler):
        return True
    if issubclass(kind, type | ModuleType | nn.Module) or kind.__module__ == "builtins":
        return False
    if kind.__module__.startswith(("torch.", "traincore.")) or not kind.__dictoffset__:
        return False
    if not any("param_groups" in code.co_names for code in _methods_of(kind)):
        return False
    # A class that holds the model too is a trainer, whose counters have other uses.
    return not any(issubclass(type(each), nn.Module) for each in vars(thing).values())


def _methods_of(kind: type) -> Iterator[CodeType]:
    for base in kind.__mro__:
        yield from (each.__code__ for each in vars(base).values() if type(each) is FunctionType)


def _incremented_in(code: CodeType) -> set[str]:
    """The attributes that a method computes from their own earlier value."""
    loaded_at, found = {}, set()
    steps = (each for each in dis.get_instructions(code) if each.opname not in ("COPY", "SWAP"))
    for index, each in enumerate(steps):
        if each.opname == "LOAD_ATTR":
            loaded_at[each.argval] = index
        elif each.opname == "STORE_ATTR" and each.argval in loaded_at:
            found |= {each.argval} if index - loaded_at[each.argval] <= _INCREMENT_LENGTH else set()
    return found
