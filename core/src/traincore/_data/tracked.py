"""A `DataLoader`'s iterator that can start at any batch, with its workers as they were.

It iterates a shallow copy of the loader, whose sampler can skip and whose batches carry the state
of their worker's generators. The order of the data, and every random draw, stay as they are.
This is the one module that relies on the insides of `DataLoader`.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, get_worker_info

from traincore._data.inspection import checksum_of_indices
from traincore._state import generators

WorkerStates = Mapping[int, Any]


def is_trackable(loader: object) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return False
    methods = ("__iter__", "_get_iterator", "_index_sampler")
    is_ordinary = all(getattr(type(loader), m) is getattr(DataLoader, m) for m in methods)
    has_strange_workers = loader._iterator is not None and tracked_workers(loader) is None
    in_order = getattr(loader, "in_order", True) or not loader.num_workers
    return is_ordinary and in_order and not has_strange_workers


def tracked_workers(loader: object) -> "Tracked | None":
    """The iterator of a loader's persistent workers, if they were started here."""
    iterator = getattr(loader, "_iterator", None)
    return iterator if isinstance(iterator, Tracked) else None


def end_workers(loader: Any) -> None:
    if (tracked := tracked_workers(loader)) is not None:
        tracked.abandon()
        loader._iterator = None


def without_persistence(loader: Any) -> Any:
    """A loader with the same data whose use leaves no workers behind."""
    if not is_trackable(loader) or not loader.persistent_workers:
        return loader
    clone = copy.copy(loader)
    vars(clone).update(persistent_workers=False, _iterator=None)
    return clone


class Tracked:
    """Stands in for the loader's own iterator, also as the one that a persistent loader keeps."""

    def __init__(
        self,
        loader: DataLoader[Any],
        *,
        skip: int = 0,
        workers: WorkerStates | None = None,
        birth: bytes | None = None,
    ) -> None:
        """Start a pass at batch `skip`. With `birth`, act as workers that were started earlier."""
        self.workers = dict(workers or {})
        """Each worker's generators, as of its last batch that was consumed."""
        self.birth: bytes = birth or generators.get_state(
            loader.generator or torch.default_generator
        )
        """The state of the generator from which the workers' seed was drawn."""
        self._count = loader.num_workers
        self._indices = indices = _Indices(loader._index_sampler)
        clone = copy.copy(loader)
        vars(clone)["batch_sampler" if loader._auto_collation else "sampler"] = indices
        clone._iterator = None
        if self._count:
            clone.collate_fn = _Collate(loader.collate_fn)
            clone.worker_init_fn = _StartWorker(loader.worker_init_fn, dict(self.workers))
        if birth is not None:
            clone.generator = torch.Generator()
            generators.set_state(clone.generator, birth)
        if self._count and (skip or birth):
            self._start_idle(clone, is_first_pass=birth is None)
            self._resume_workers(clone, skip)
        else:
            self._iterator: Any = iter(clone)
            indices.skip(skip)
        if loader.persistent_workers:
            loader._iterator = self  # type: ignore[assignment]

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._iterator)

    def __next__(self) -> Any:
        if not self._count:
            return next(self._iterator)
        batch, trace = next(self._iterator)
        self.workers[trace.worker] = trace.generators
        return batch

    def _reset(self, loader: DataLoader[Any]) -> None:
        """What a persistent loader calls to begin each later pass."""
        self._iterator._reset(loader)

    def order(self) -> int:
        """A checksum of the latest indices, which tells whether a resume found the same order."""
        latest = self._indices.latest
        return checksum_of_indices(latest if isinstance(latest, list | tuple) else [latest])

    def has_dead_workers(self) -> bool:
        return bool(self._count) and not all(each.is_alive() for each in self._iterator._workers)

    def drain(self) -> None:
        """Take the batches that were prefetched for a pass that was left: they drew numbers too."""
        self._indices.stop()
        for _ in range(self._iterator._send_idx - self._iterator._rcvd_idx):
            with suppress(Exception):  # a plain loop would never have seen these batches' errors
                next(self)

    def abandon(self) -> None:
        """End the workers without waiting for them to finish a batch."""
        if self._count:
            for worker in self._iterator._workers:
                worker.terminate()
            with suppress(Exception):
                self._iterator._shutdown_workers()

    def _start_idle(self, clone: DataLoader[Any], *, is_first_pass: bool) -> None:
        self._indices.idle = True
        # A new iterator starts its sampler once before it draws the workers' seed, to no purpose.
        self._indices.false_starts = int(is_first_pass)
        self._iterator = iter(clone)
        self._indices.idle = False

    def _resume_workers(self, clone: DataLoader[Any], skip: int) -> None:
        # The reset makes a new cycle of workers and then prefetches, so this must come in between.
        self._indices.before_first = partial(self._skip_batches_and_turns, skip)
        try:
            self._iterator._reset(clone)
        finally:
            self._indices.before_first = None  # a cycle would delay the workers' end by seconds

    def _skip_batches_and_turns(self, count: int) -> None:
        self._indices.skip(count)
        for _ in range(count % self._count):  # so that each batch reaches its original worker
            next(self._iterator._worker_queue_idx_cycle)


class _Indices:
    """The loader's sampler, which it can skip through, hold back and stop."""

    def __init__(self, sampler: Any) -> None:
        self.latest: Any = None
        self.idle = False
        self.false_starts = 0
        self.before_first: Callable[[], None] | None = None
        self._sampler = sampler
        self._source: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if not self.idle:
            self._source = iter(self._sampler)
            return self._indices()
        if self.false_starts:
            self.false_starts -= 1
            iter(self._sampler)
        return iter(())

    def skip(self, count: int) -> None:
        for index in islice(self._source, count):
            self.latest = index

    def stop(self) -> None:
        self._source = iter(())

    def _indices(self) -> Iterator[Any]:
        if self.before_first is not None:
            self.before_first()
        while (index := next(self._source, self)) is not self:
            self.latest = index
            yield index


@dataclass
class _Trace:
    """An object, and not a tuple, so that the pinning thread does not walk through it."""

    worker: int
    generators: Mapping[str, Any]


@dataclass
class _Collate:
    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> tuple[Any, _Trace]:
        batch, worker = self.collate(samples), get_worker_info()
        assert worker is not None
        return batch, _Trace(worker.id, generators.capture(generators.host_generators()))


@dataclass
class _StartWorker:
    start: Callable[[int], None] | None
    states: WorkerStates

    def __call__(self, worker: int) -> None:
        if self.start is not None:
            self.start(worker)
        generators.restore(generators.host_generators(), self.states.get(worker, {}))
