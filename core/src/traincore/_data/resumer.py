"""Chooses how each loader is iterated, and says once when a resume may not be exact."""

import weakref
from collections.abc import Iterator, Mapping
from inspect import GEN_CREATED, getgeneratorstate, isgenerator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from traincore._data import inspection
from traincore._data.memory import LoaderMemory, Slot
from traincore._data.sources import Replayed, Skipped, Source, Trusted
from traincore._data.tracked import end_workers, is_trackable, tracked_workers
from traincore._ranks.ddp import obstacle_in_ddp
from traincore._signals import SignalHandler
from traincore._state import generators
from traincore._state.entries import has_state_dict
from traincore._state.registry import StateRegistry
from traincore._utils.messages import WarnOnce

_SPLITS_KEPT = 32


class LoaderResumer:
    def __init__(
        self,
        registry: StateRegistry,
        signals: SignalHandler,
        saved: Mapping[str, Any] | None,
        *,
        is_saved: bool,
    ) -> None:
        self._is_saved = is_saved
        self._registry = registry
        self._signals = signals
        self._resumed = saved is not None
        self._warnings = WarnOnce()
        self._memory = LoaderMemory(saved, self.warn_inexact)
        self._saved_splits: Mapping[str, list[int]] = saved["splits"] if saved else {}
        self._splits = dict(self._saved_splits)
        self._has_looked = self._has_said_all = False
        self._ranks = 1
        self._sources: weakref.WeakSet[Source] = weakref.WeakSet()
        self._inspected: set[str] = set()
        self._bystanders: list[tuple[weakref.ref[DataLoader[Any]], Any]] = []

    def warn_inexact(self, reason: str) -> None:
        if self._resumed and not self._has_said_all:
            self._warnings.warn(reason, f"this resume may not be exact: {reason}.")

    def note_ranks(self, before: int, now: int) -> None:
        self._ranks = now
        if before != now:
            self.warn_inexact(
                f"it was saved by {before} rank(s) and has {now}, so the data order differs"
            )
            self._has_said_all = True

    def before_training(self) -> None:
        """Look, once, at what the script has built, before a resumed epoch builds more."""
        if self._has_looked or not self._resumed:
            return
        self._has_looked = True
        if reason := obstacle_in_ddp(self._ranks):
            self.warn_inexact(reason)
        loaders = [x for x in inspection.live_instances(DataLoader) if hasattr(x, "_iterator")]
        for loader in loaders:
            end_workers(loader)  # from an earlier attempt in this process, as in a notebook
        loaders = [loader for loader in loaders if not has_state_dict(loader)]
        self._memory.note_what_exists(loaders)
        self._bystanders = [(weakref.ref(each), self._traces_of_use(each)) for each in loaders]

    def start(self, loader: Any, phase: str) -> Source:
        kept = self._registry.generators()
        slot = self._memory.begin_pass(loader, phase, kept) if self._is_saved else None
        source = self._source(loader, slot, phase)
        source.start()
        return source

    def resume(self, loader: Any, saved: Mapping[str, Any]) -> Source:
        kept = self._registry.generators()
        slot = self._memory.continue_pass(loader, saved["slot"], kept)
        source = self._source(
            loader, slot or self._memory.begin_pass(loader, "train", kept), "train"
        )
        source.resume(saved)
        return source

    def release(self) -> None:
        for source in self._sources:
            source.release()

    def state_dict(self) -> dict[str, Any]:
        return self._memory.state_dict() | {"splits": self._splits}

    def state_of(self, source: Source) -> dict[str, Any]:
        slots = (index for index, slot in enumerate(self._memory.slots) if slot is source.slot)
        return source.state_dict() | {"slot": next(slots, None)}

    def after_epoch(self) -> None:
        """Notice loaders with a memory that were iterated behind the run's back."""
        for reference, before in self._bystanders:
            if (loader := reference()) is not None:
                now = self._traces_of_use(loader)
                if any(before.get(key) != now[key] for key in now):
                    self.warn_inexact(
                        "a DataLoader with persistent workers or its own generator is iterated "
                        "where traincore cannot see it. Pass it to run.train or run.evaluate "
                        "unwrapped, and do not iterate it before"
                    )

    def _traces_of_use(self, loader: DataLoader[Any]) -> dict[object, Any]:
        """What changes when the loader is iterated, and is not saved."""
        kept = self._registry.generators().values()
        traces: dict[object, Any] = {
            id(generator): generators.get_state(generator)
            for generator in inspection.own_generators(loader)
            if generator not in kept and not self._memory.knows(generator)
        }
        if loader._iterator is not None and not tracked_workers(loader):
            traces["pass"] = getattr(loader._iterator, "_sampler_iter", None)
        return traces

    def _source(self, loader: Any, slot: Slot | None, phase: str) -> Source:
        kind: type[Source] = Replayed
        if not self._is_saved:
            kind = Source
        elif has_state_dict(loader):
            kind = Trusted
        elif is_trackable(loader):
            kind = Skipped
        if self._resumed and kind is not Trusted and phase not in self._inspected:
            self._inspected.add(phase)
            if reason := self._obstacle_in(loader):
                self.warn_inexact(reason)
        self._check_split(loader, phase)
        source = kind(loader, slot, self._registry.generators, self._signals, self.warn_inexact)
        self._sources.add(source)
        return source

    def _check_split(self, loader: Any, phase: str) -> None:
        if (split := inspection.split_of(loader)) is None:
            return
        was_made_before_loops = any(ref() is loader for ref, _ in self._bystanders)
        if was_made_before_loops and split not in self._saved_splits.get(phase, [split]):
            self.warn_inexact(
                "the data is split differently than before, which may mix training and held-out "
                "samples. Seed the generator before random_split"
            )
        if split not in (known := self._splits.get(phase, [])):
            self._splits[phase] = [*known[-_SPLITS_KEPT:], split]

    def _obstacle_in(self, loader: Any) -> str | None:
        has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
        known = [*inspection.own_generators(loader)]
        known += [] if has_workers else self._registry.generators().values()
        if path := inspection.private_generator(loader, known):
            return (
                f"{path} is a generator that is not saved. Draw from the global generators, "
                "or, with no workers, put it in state"
            )
        if has_workers and not getattr(loader, "in_order", True):
            return "the loader has in_order=False"
        if has_workers and loader.persistent_workers:
            if not is_trackable(loader):
                return "the loader's persistent workers were not started by traincore"
            if isinstance(loader.dataset, IterableDataset):
                return "persistent workers keep copies of an IterableDataset, which are not saved"
        if isinstance(loader, Iterator) and not _is_unstarted(loader):
            return (
                "the loader is an iterator, which earlier passes may have advanced. "
                "Pass the iterable itself"
            )
        return None


def _is_unstarted(iterator: object) -> bool:
    if isgenerator(iterator):
        return getgeneratorstate(iterator) == GEN_CREATED
    return isinstance(iterator, enumerate | zip | map | filter)  # made afresh around a loader
