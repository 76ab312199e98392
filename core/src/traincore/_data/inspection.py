"""Looking at loaders from outside, for their generators and for what defeats an exact resume."""

import gc
import sys
import zlib
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from types import FrameType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from traincore._state.generators import GENERATOR_TYPES

_SEARCH_DEPTH = 5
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
    seen = {id(generator) for generator in known}
    level: list[tuple[str, Any]] = [("loader", loader)]
    for _ in range(_SEARCH_DEPTH):
        deeper = []
        for path, thing in level:
            if id(thing) not in seen:
                seen.add(id(thing))
                if isinstance(thing, GENERATOR_TYPES):
                    return path
                deeper += [(path + step, member) for step, member in _members(thing)]
        level = deeper
    return None


def _members(thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, list | tuple):
        yield from ((f"[{i}]", item) for i, item in enumerate(thing[:_ITEMS_SEARCHED]))
    elif not isinstance(thing, type | ModuleType | GeneratorType | torch.Tensor):
        attributes = islice(getattr(thing, "__dict__", {}).items(), 8 * _ITEMS_SEARCHED)
        yield from ((f".{name}", value) for name, value in attributes if name != "_iterator")


def live_loaders() -> list[DataLoader[Any]]:
    return [thing for thing in gc.get_objects() if issubclass(type(thing), DataLoader)]


def ids_of_live(type_names: Collection[str]) -> set[int]:
    """The objects of these types that exist now, including those that `gc` does not track."""
    things = gc.get_referents(*gc.get_objects())
    frame: FrameType | None = sys._getframe().f_back
    while frame is not None:
        things += frame.f_locals.values()
        frame = frame.f_back
    things += gc.get_referents(*(t for t in things if type(t) is dict and not gc.is_tracked(t)))
    kinds = {kind for kind in set(map(type, things)) if kind.__name__ in type_names}
    return {id(thing) for thing in things if type(thing) in kinds}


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
