"""Looking at loaders from outside, for their generators and for what defeats an exact resume."""

import gc
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from traincore._state.generators import GENERATOR_TYPES

T = TypeVar("T")

_ITEMS_SEARCHED = 32
_ELEMENTS_SUMMED = 4096


def own_generators(loader: object) -> list[torch.Generator]:
    """The generators that a `DataLoader` and its samplers were given."""
    if not isinstance(loader, DataLoader):
        return []
    batch_sampler = loader.batch_sampler
    holders = (loader, loader.sampler, batch_sampler)
    inner = (getattr(holder, "sampler", None) for holder in holders[1:])
    found = (getattr(holder, "generator", None) for holder in (*holders, *inner))
    return list({id(g): g for g in found if isinstance(g, torch.Generator)}.values())


def private_generator(loader: object, known: Collection[object]) -> str | None:
    """The path to a generator that a loader's dataset, transforms or sampler keep to themselves."""
    known_ids = set(map(id, known))
    for path, thing in _reachable([("loader", loader)], depth=5):
        if issubclass(type(thing), GENERATOR_TYPES) and id(thing) not in known_ids:
            return path
    return None


def live_instances(base: type[T]) -> list[T]:
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [thing for thing in gc.get_referrers(*kinds) if type(thing) in kinds]


def named_by_script() -> Iterator[object]:
    """What the variables of the calling code hold, and what that holds, a little way down."""
    variables: list[tuple[str, Any]] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("traincore."):
            variables += [*frame.f_locals.items(), *frame.f_globals.items()]
        frame = frame.f_back
    return (thing for _, thing in _reachable(variables, depth=3))


def _reachable(level: list[tuple[str, Any]], depth: int) -> Iterator[tuple[str, Any]]:
    seen = set()
    for _ in range(depth):
        deeper: list[tuple[str, Any]] = []
        for path, thing in level:
            if id(thing) not in seen:
                seen.add(id(thing))
                yield path, thing
                deeper += [(path + step, member) for step, member in _members(thing)]
        level = deeper


def _members(thing: Any) -> list[tuple[str, Any]]:
    kind = type(thing)  # isinstance would run the code of lazy proxies
    if kind in (list, tuple):
        return [(f"[{index}]", item) for index, item in enumerate(thing[:_ITEMS_SEARCHED])]
    if kind is dict:
        return [("[...]", item) for item in islice(thing.values(), _ITEMS_SEARCHED)]
    if not issubclass(kind, type | ModuleType | FunctionType | torch.Tensor):
        with suppress(AttributeError):
            attributes = list(object.__getattribute__(thing, "__dict__").items())
            return [(f".{name}", value) for name, value in attributes if name != "_iterator"]
    return []


def checksum_of_indices(indices: Iterable[Any]) -> int:
    whole = (i for i in indices if hasattr(i, "__index__") and getattr(i, "ndim", 0) == 0)
    return zlib.crc32(repr(list(map(int, whole))).encode())


def split_of(loader: object) -> int | None:
    """A checksum of which samples a loader's `Subset` holds."""
    if not isinstance(loader, DataLoader) or not isinstance(loader.dataset, Subset):
        return None
    return checksum_of_indices(islice(loader.dataset.indices, 256))


def fingerprint(batch: Any, checksum: int = 0, depth: int = 0) -> int:
    """A checksum of the start of a batch's contents. It never waits for a device."""
    if type(batch) is torch.Tensor and batch.is_cpu and batch.layout is torch.strided:
        if not batch.is_nested and not batch.is_quantized:
            batch = repr(batch.detach().flatten()[:_ELEMENTS_SUMMED].tolist())
    elif isinstance(batch, np.ndarray) and not batch.dtype.hasobject:
        batch = batch.flat[:_ELEMENTS_SUMMED].tobytes()
    if isinstance(batch, str | bytes):
        batch = batch[: 32 * _ELEMENTS_SUMMED]
    if isinstance(batch, str | bytes | int | float):
        return zlib.crc32(ascii(batch).encode(), checksum)
    if isinstance(batch, Mapping | list | tuple) and depth < 3:
        for item in islice(batch.values() if isinstance(batch, Mapping) else batch, 8):
            checksum = fingerprint(item, checksum, depth + 1)
    return checksum
