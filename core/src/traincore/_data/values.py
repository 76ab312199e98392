"""The small values inside a loader that iterating it can change: generators and epoch counters."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from traincore._data.traversal import attributes
from traincore._state import generators
from traincore._state.generators import GENERATOR_TYPES

# Accelerate's loaders count their passes in `iteration`, and Fabric's in `_num_iter_calls`. Other
# numbers are never restored, because one may describe a cache or an open file, which a new process
# does not have.
_COUNTER_NAMES = ("epoch", "_epoch", "iteration", "_num_iter_calls")


@dataclass(frozen=True, eq=False)
class LoaderValue:
    """A generator, or with `name`, an integer attribute."""

    owner: Any
    name: str | None = None

    def get(self) -> Any:
        return getattr(self.owner, self.name) if self.name else generators.get_state(self.owner)

    def set(self, state: Any) -> None:
        if self.name:
            vars(self.owner)[self.name] = state
        else:
            generators.set_state(self.owner, state)


def values_in(path: str, thing: object) -> Iterator[tuple[str, LoaderValue]]:
    """The thing itself if it is a private generator, or else its epoch counters, by path."""
    if issubclass(type(thing), GENERATOR_TYPES):
        if not _is_global(thing) and not isinstance(thing, random.SystemRandom):
            yield path, LoaderValue(thing)
        return
    found = attributes(thing)
    for name in _COUNTER_NAMES:
        if type(found.get(name)) is int:
            yield f"{path}.{name}", LoaderValue(thing, name)


def _is_global(generator: object) -> bool:
    functions: tuple[Any, ...] = (random.random, np.random.rand)
    known = [*generators.global_generators().values(), *(each.__self__ for each in functions)]
    return any(generator is each for each in known)
