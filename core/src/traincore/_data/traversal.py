"""A bounded, breadth-first walk through the objects that an object refers to.

It runs none of their code: it uses no `getattr` and no `isinstance`, which lazy proxies intercept.
"""

import gc
import inspect
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

ITERATOR_WRAPPERS = (enumerate, zip, map, filter, islice)
"""Built-in iterators that pass on the items of other iterators."""

_ITEMS_PER_CONTAINER = 32
_OBJECTS_PER_LOADER = 500
_SCALARS = {type(None), bool, int, float, str, bytes}
_CONTAINERS = {list, tuple, set, dict, OrderedDict}
_CODE = {FunctionType, BuiltinFunctionType, MethodDescriptorType, MemberDescriptorType, property}
_LEAVES = (ModuleType, torch.Tensor, np.ndarray)

Member = tuple[str, Any]
"""A path such as `loader.dataset.transforms[0]`, and the object that it leads to."""


def walk(
    roots: Iterable[Member], limit: int, enters: Callable[[Any], bool] = lambda _: True
) -> Iterator[Member]:
    """Yield up to `limit` objects, nearest first, each once and with its shortest path."""
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < limit:
        path, thing = queue.popleft()
        if id(thing) in seen or not _may_matter(thing):
            continue
        seen[id(thing)] = thing  # which keeps its id from being used again
        yield path, thing
        if enters(thing):
            queue += [(path + step, x) for step, x in members(thing) if _may_matter(x)]


def walk_loader(roots: Iterable[Member]) -> Iterator[Member]:
    """Walk through a loader or its parts. This runs for each pass, so it is kept short."""
    return walk(roots, _OBJECTS_PER_LOADER, _is_part_of_loader)


def _is_part_of_loader(thing: object) -> bool:
    """A loader may refer to a run, which leads to the loaders of other passes."""
    is_ours = str(type(thing).__module__).startswith(("traincore.", "logging"))
    return not is_ours and not issubclass(type(thing), type)


def attributes(thing: object) -> dict[str, Any]:
    """Like `vars`, but empty for a class, and for an object that has no `__dict__`."""
    try:
        return (
            {}
            if issubclass(type(thing), type)
            else dict(object.__getattribute__(thing, "__dict__"))
        )
    except (AttributeError, TypeError):
        return {}


def members(thing: Any) -> list[Member]:
    """What an object refers to directly: its items, attributes or variables."""
    kind = type(thing)
    if kind in (list, tuple):
        return _items(thing)
    if kind in ITERATOR_WRAPPERS:
        return _items(gc.get_referents(thing))  # they have no attributes
    if kind is MethodType:
        return [(".__self__", thing.__self__)]
    if kind is partial:
        named = {"func": thing.func, "args": thing.args, **thing.keywords}
    elif kind is FunctionType:
        named = _variables_of_function(thing)
    elif kind is GeneratorType:
        used = _used_globals(thing.gi_code, thing.gi_frame.f_globals) if thing.gi_frame else {}
        named = used | dict(inspect.getgeneratorlocals(thing))
    elif issubclass(kind, dict):
        return _items(dict.values(thing))
    elif issubclass(kind, type):
        named = data_in(thing)
    else:
        named = _slots(thing) | attributes(thing) | {"__class__": kind}
        named.pop("_iterator", None)  # a DataLoader's workers, with their queues and threads
    return [(f".{name}", member) for name, member in named.items()]


def data_in(namespace: type | ModuleType) -> dict[str, Any]:
    """The members of a class or module that are not code."""
    return {
        name: member
        for name, member in list(vars(namespace).items())
        if not name.startswith("__") and type(member) not in _CODE
    }


def _slots(thing: object) -> dict[str, Any]:
    slots = {}
    for base in type(thing).__mro__:
        for name, slot in vars(base).items() if vars(base).get("__slots__") else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):  # the slot is empty
                    slots[name] = slot.__get__(thing)
    return slots


def _may_matter(thing: Any) -> bool:
    kind = type(thing)
    if kind in _SCALARS or (kind in _CONTAINERS and not thing):
        return False
    return not issubclass(kind, _LEAVES)


def _items(container: Iterable[Any]) -> list[Member]:
    first = list(islice(container, _ITEMS_PER_CONTAINER))
    return [(f"[{index}]", item) for index, item in enumerate(first)]


def _variables_of_function(function: FunctionType) -> dict[str, Any]:
    variables = _used_globals(function.__code__, function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            variables[name] = cell.cell_contents
    return variables | {"__defaults__": function.__defaults__} | (function.__kwdefaults__ or {})


def _used_globals(code: CodeType, namespace: dict[str, Any]) -> dict[str, Any]:
    """The globals that the code names, except functions, which would lead into libraries."""
    used = {name: namespace[name] for name in code.co_names if name in namespace}
    return {name: value for name, value in used.items() if type(value) is not FunctionType}
