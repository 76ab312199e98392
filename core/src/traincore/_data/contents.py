"""What a loader is made of: the loaders that it wraps, and all that it keeps between passes."""

import inspect
import io
from collections.abc import Collection, Iterator
from types import GeneratorType
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from traincore._compat.streaming import is_streaming_dataset
from traincore._data import traversal
from traincore._data.accumulation import length_of
from traincore._data.states import (
    IteratorState,
    LoaderState,
    StateDictState,
    TorchGeneratorState,
    ValueState,
    WorkersState,
)
from traincore._data.values import LoaderValue, values_in
from traincore._state.entries import has_state_dict

STATE_DICT = "loader.state_dict()"
WORKERS = "loader.workers()"


class LoaderContents:
    """The result of one search through a loader, at the start of a pass.

    Args:
        loader: What the script gave the run. It may be any iterable.
        kept: The objects in the run's `state`, which are restored elsewhere.
        search: Whether to look inside the loader at all.
    """

    def __init__(self, loader: Any, kept: Collection[object], *, search: bool) -> None:
        self.loader = loader
        self.is_proxy = isinstance(loader, DataLoader) and not _is_dataloader(loader)
        """It poses as a `DataLoader` and wraps one, as a loader prepared by Accelerate does."""
        self.has_state_dict = has_state_dict(loader.__class__ if self.is_proxy else loader)
        self.own_generators = _generators_given_to(loader)
        self.dataloaders: list[DataLoader[Any]] = []
        self.streams: list[Any] = []
        """Its streaming datasets."""
        self.states: dict[str, LoaderState] = {}
        """What it keeps between passes, by path. It is restored in this order."""
        self._kept = set(map(id, kept))
        self._batch_sizes: list[int] = []
        if search and type(loader) not in (list, tuple, range, str):
            self._search()

    @property
    def main(self) -> Any:
        """The object that identifies the loader. A wrapping iterator is new in every pass."""
        is_wrapper = isinstance(self.loader, Iterator) and not self.has_state_dict
        return self.dataloaders[0] if is_wrapper and self.dataloaders else self.loader

    @property
    def batch_size(self) -> int | None:
        first = self.dataloaders[0] if self.dataloaders else None
        holders = (first, first.batch_sampler, first.sampler) if first is not None else ()
        sizes = [getattr(holder, "batch_size", None) for holder in holders] + self._batch_sizes
        return next((size for size in sizes if type(size) is int), None)

    def signature(self) -> str:
        """Tells it from the other loaders of its phase, in a new process too."""
        main = self.main
        if not isinstance(main, DataLoader):
            return str(length_of(main))
        # Accelerate's sampler makes its generator in the first pass, and seeds it in each.
        own = [] if self.is_proxy else _generators_given_to(main)
        seeds = [generator.initial_seed() for generator in own]
        dataset = type(main.dataset).__name__, length_of(main.dataset)
        return repr((*dataset, main.batch_size, main.num_workers, seeds))

    def _search(self) -> None:
        if self.has_state_dict and not self.is_proxy:
            self.states[STATE_DICT] = StateDictState(self.loader)
        values: dict[str, LoaderState] = {}
        own = [each for each in self.own_generators if id(each) not in self._kept]
        for index, generator in enumerate(own):
            values[f"generator/{index}"] = TorchGeneratorState(LoaderValue(generator))
        # The paths below which a `state_dict` is responsible, and below which an iterator is open.
        saved_elsewhere: tuple[str, ...] = ()
        opened: tuple[str, ...] = ()
        for path, thing in traversal.walk_loader([("loader", self.loader)]):
            self._note(path, thing)
            if id(thing) in self._kept or self._is_saved_by_loader(thing):
                saved_elsewhere += (f"{path}.", f"{path}[")
            if f"{path}.".startswith(saved_elsewhere) or any(thing is each for each in own):
                continue
            if type(thing).__module__ == DataLoader.__module__ and not _is_dataloader(thing):
                opened += (f"{path}.",)
            for name, value in values_in(path, thing):
                if isinstance(value.owner, torch.Generator):
                    values[name] = TorchGeneratorState(value, is_in_use=path.startswith(opened))
                else:
                    values[name] = ValueState(value)
        if not self.has_state_dict:
            for index, iterator in enumerate(_iterators_in(self.loader)):
                self.states[f"iterator/{index}"] = IteratorState(iterator)
        self.states |= values  # last, because loading a `state_dict` may draw from them

    def _note(self, path: str, thing: Any) -> None:
        is_generator = type(thing) is GeneratorType
        variables = (
            inspect.getgeneratorlocals(thing) if is_generator else traversal.attributes(thing)
        )
        if type(size := variables.get("batch_size")) is int:
            self._batch_sizes.append(size)
        if is_streaming_dataset(thing):
            self.streams.append(thing)
        if not _is_dataloader(thing):
            return
        is_main = thing is self.loader or (self.is_proxy and not self.dataloaders)
        self.dataloaders.append(thing)
        if self.has_state_dict and not is_main:
            return
        if has_state_dict(thing) and thing is not self.loader:
            key = STATE_DICT if is_main else f"{path}.state_dict()"
            self.states[key] = StateDictState(thing, is_wrapped=not is_main)
        if thing.persistent_workers:
            self.states[WORKERS if is_main else f"{path}.workers()"] = WorkersState(thing)

    def _is_saved_by_loader(self, thing: Any) -> bool:
        """Whether a loader's `state_dict` covers it, and so must be the only one to restore it."""
        kind = type(thing)
        is_whole_loader = _is_dataloader(thing) or (self.is_proxy and thing is self.loader)
        if not self.has_state_dict or is_whole_loader or issubclass(kind, nn.Module):
            return False
        return thing is self.loader or has_state_dict(kind)


def _is_dataloader(thing: object) -> bool:
    return issubclass(type(thing), DataLoader)


def _generators_given_to(loader: object) -> list[torch.Generator]:
    """The generators that a `DataLoader` and its samplers were given."""
    if not isinstance(loader, DataLoader):
        return []
    holders = (loader, loader.sampler, loader.batch_sampler)
    inner = (getattr(holder, "sampler", None) for holder in holders[1:])
    found = (getattr(holder, "generator", None) for holder in (*holders, *inner))
    return list({id(g): g for g in found if isinstance(g, torch.Generator)}.values())


def _iterators_in(thing: Any, *, is_argument: bool = False) -> Iterator[Any]:
    """The iterators from which a loader takes its batches, if it is one itself."""
    kind = type(thing)
    if kind in traversal.ITERATOR_WRAPPERS:
        for _, member in traversal.members(thing):
            for each in member if type(member) is tuple else [member]:
                yield from _iterators_in(each, is_argument=is_argument)
    elif issubclass(kind, Iterator) and not (is_argument and issubclass(kind, io.IOBase)):
        yield thing
        if kind is GeneratorType and inspect.getgeneratorstate(thing) == inspect.GEN_CREATED:
            for argument in inspect.getgeneratorlocals(thing).values():
                if not is_argument or type(argument) is not GeneratorType:
                    yield from _iterators_in(argument, is_argument=True)
