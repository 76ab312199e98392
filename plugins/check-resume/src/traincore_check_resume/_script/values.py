"""Summarising one object and finding its parts, without running any of its class's code.

So this tests `type(thing)` and not `isinstance`, which may call a property, and it calls the
methods of built-in base classes and not the object's own.
"""

import gc
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from itertools import count, islice
from types import (
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

from traincore_check_resume._script.checksums import (
    GENERATOR_TYPES,
    checksum,
    generator_checksum,
    tensor_checksum,
)
from traincore_check_resume._trace import VariableValue

Parts = Iterator[tuple[str, Any]]
"""Each part with the text that leads to it, such as `.weight` or `[3]`."""

_SAMPLE_SIZE = 4096
_MAX_KEYS = 64
_ITEMS_AT_EACH_END = 4
_NUMBERS = (type(None), bool, int, float, complex)
_SEQUENCES = (list, tuple, deque)
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}
_IGNORED_PACKAGES = ("traincore", "logging", "threading", "multiprocessing", "tqdm", "datetime")


def summarize(thing: Any) -> VariableValue:
    """Text is never shown, because it may be a secret."""
    kind = type(thing)
    if any(kind is each for each in _NUMBERS):
        return VariableValue(
            "number", f"{thing:.6g}" if kind is float else repr(thing), repr(thing)
        )
    if issubclass(kind, np.number | np.bool_):
        return summarize(np.generic.item(thing))
    if kind is str or kind is bytes:
        return VariableValue("other", f"{kind.__name__} of length {len(thing)}", checksum(thing))
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        return _summarize_tensor(thing)
    if issubclass(kind, np.ndarray):
        return _summarize_array(np.asarray(thing))
    if issubclass(kind, GENERATOR_TYPES) and not issubclass(kind, random.SystemRandom):
        return VariableValue("generator", kind.__name__, generator_checksum(thing))
    if issubclass(kind, Enum):
        return VariableValue("other", f"{kind.__name__}.{attributes(thing).get('_name_')}")
    if base := _base_among(kind, (*_SEQUENCES, dict, set, frozenset)):
        items = islice(base.__iter__(thing), _SAMPLE_SIZE)
        plain = [repr(it) for it in items if type(it) is int or type(it) is float]
        contents = sorted(plain) if base in (set, frozenset) else plain
        return VariableValue(
            "other", f"{kind.__name__} of {base.__len__(thing)}", checksum(*contents)
        )
    if _has(kind, "__next__"):
        return VariableValue("iterator", kind.__name__, _iterator_position(thing))
    return VariableValue("stateful" if _has(kind, "load_state_dict") else "object", kind.__name__)


def parts_of(thing: Any, is_users: Callable[[str], bool]) -> Parts:
    """`is_users` tells whether the module of a given name is part of the user's script."""
    kind = type(thing)
    if issubclass(kind, (str, bytes, torch.Tensor, np.ndarray, *_NUMBERS, *GENERATOR_TYPES, Enum)):
        return
    if issubclass(kind, dict):
        for index, (key, item) in enumerate(list(islice(dict.items(thing), _MAX_KEYS))):
            is_plain = type(key) is str or type(key) is int
            yield f"[{key!r}]" if is_plain else f"[key {index}]", item
    elif base := _base_among(kind, _SEQUENCES):
        indices = range(base.__len__(thing))
        for index in sorted({*indices[:_ITEMS_AT_EACH_END], *indices[-_ITEMS_AT_EACH_END:]}):
            yield f"[{index}]", base.__getitem__(thing, index)
    elif kind is FunctionType:
        yield from _function_parts(thing) if is_users(thing.__module__) else ()
    elif kind is MethodType:
        yield ".__self__", thing.__self__
    elif kind is partial:
        yield from ((".func", thing.func), (".args", thing.args), (".keywords", thing.keywords))
    elif kind is GeneratorType:
        if (frame := thing.gi_frame) and not thing.gi_running and not _is_ignored(frame.f_globals):
            yield from ((f"'s variable {name}", it) for name, it in list(frame.f_locals.items()))
    elif kind.__module__ in ("builtins", "itertools") and _has(kind, "__next__"):
        inner = (it for it in gc.get_referents(thing) if _has(type(it), "__next__"))
        yield from ((f"'s source {index}", it) for index, it in enumerate(inner))
    elif issubclass(kind, type):
        yield from _class_parts(thing, is_users)
    elif not issubclass(kind, ModuleType) and not _is_ignored({"__name__": kind.__module__}):
        yield from _object_parts(thing, is_users)


def attributes(thing: Any) -> dict[str, Any]:
    """What the object holds in its `__dict__` and its slots."""
    found: dict[str, Any] = {}
    kind: Any = type(thing)
    for name, descriptor in _storage_of(kind):
        with suppress(AttributeError):
            value = descriptor.__get__(thing)
            found |= value if name == "__dict__" else {name: value}
    return found


def _object_parts(thing: Any, is_users: Callable[[str], bool]) -> Parts:
    kind, own = type(thing), attributes(thing)
    if issubclass(kind, torch.nn.Module):
        members = own.get("_buffers", {}) | own.get("_parameters", {}) | own.get("_modules", {})
        own = {name: it for name, it in own.items() if name not in _MODULE_INTERNALS} | members
    # A library's private attributes are its own affair, unless they hold a position or a generator.
    shows_all = is_users(kind.__module__) or _has(kind, "__next__")
    for name, item in own.items():
        if shows_all or not name.startswith("_") or issubclass(type(item), GENERATOR_TYPES):
            yield f".{name}", item
    yield from ((label, it) for label, it in _class_parts(kind, is_users) if label[1:] not in own)


def _class_parts(kind: type, is_users: Callable[[str], bool]) -> Parts:
    if is_users(kind.__module__):
        for name, item in list(vars(kind).items()):
            if not name.startswith(("__", "_abc_")) and not _has(type(item), "__get__"):
                yield f".{name}", item


def _function_parts(function: FunctionType) -> Parts:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            yield f"'s variable {name}", cell.cell_contents
    names = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    for name, item in (defaults | (function.__kwdefaults__ or {})).items():
        yield f"'s default {name}", item
    yield from ((f".{name}", it) for name, it in vars(function).items() if name[:2] != "__")


def _summarize_tensor(tensor: torch.Tensor) -> VariableValue:
    if tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided:
        return VariableValue("tensor", "tensor", tensor_checksum(tensor))
    sample = tensor.detach()[_sample_slices(tensor.shape)]
    text = f"tensor of shape {tuple(tensor.shape)}"
    if not sample.is_quantized:
        if tensor.numel() == 1:
            text = f"tensor({summarize(sample.item()).text})"
        elif sample.shape == tensor.shape and not sample.bool().any():
            text = f"zeros of shape {tuple(tensor.shape)}"
    return VariableValue("tensor", text, tensor_checksum(sample))


def _summarize_array(array: Any) -> VariableValue:
    data = b"" if array.dtype.hasobject else array[_sample_slices(array.shape)].tobytes()
    return VariableValue("tensor", f"array of shape {array.shape}", checksum(data))


def _sample_slices(shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Slices that take evenly spaced elements. A dataset may be too large to read at each step."""
    steps = [1] * len(shape)
    while (
        math.prod(sizes := [-(-n // s) for n, s in zip(shape, steps, strict=True)]) > _SAMPLE_SIZE
    ):
        steps[sizes.index(max(sizes))] *= 2
    return (*(slice(None, None, step) for step in steps), ...)


def _iterator_position(iterator: Any) -> str:
    kind = type(iterator)
    if kind is enumerate:
        return repr(iterator.__reduce__()[1][1])
    if kind is count:
        return repr(iterator)
    if kind.__module__ == "builtins" and _has(kind, "__length_hint__"):
        return repr(iterator.__length_hint__())
    if kind.__module__ == "itertools":  # `cycle` keeps the items that it has given in a list
        return repr([len(it) for it in gc.get_referents(iterator) if type(it) is list])
    return ""


def _is_ignored(module_globals: dict[str, Any]) -> bool:
    return str(module_globals.get("__name__")).startswith(_IGNORED_PACKAGES)


def _base_among(kind: type, bases: tuple[type, ...]) -> Any:
    return next((base for base in bases if issubclass(kind, base)), None)


def _has(kind: type, name: str) -> bool:
    return any(name in vars(base) for base in kind.__mro__)


@cache
def _storage_of(kind: type) -> list[tuple[str, Any]]:
    """The built-in descriptors through which an instance's attributes can be read."""
    found = [(name, vars(base).get(name)) for base in kind.__mro__ for name in _stored_by(base)]
    built_in = (GetSetDescriptorType, MemberDescriptorType)
    return [(name, it) for name, it in found if type(it) in built_in]


def _stored_by(kind: type) -> list[str]:
    members = vars(kind)
    slots = [name for name, it in members.items() if type(it) is MemberDescriptorType]
    return ["__dict__", *(slots if "__slots__" in members else ())]
