"""The private names of torch's `DataLoader` and of torchdata's `StatefulDataLoader`.

`ResumableIterator` iterates a shallow copy of a loader, whose sampler can skip and whose batches
carry the state of the worker that made them. The order of the data, and every random draw, stay
as they are without it.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any, Protocol, Self

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe, get_worker_info

Collate = Callable[[Any], Any]


class WorkerState(Protocol):
    """The state of one worker process. It is made inside that process, after `worker_init_fn`."""

    def __init__(self, collate: Collate, saved: Mapping[str, Any]) -> None: ...

    def capture(self) -> Mapping[str, Any]: ...


def is_ordinary(loader: object) -> bool:
    """Whether it is a `DataLoader` that iterates as torch's does, and gives batches in order."""
    # Not `isinstance`, which Accelerate's wrappers also pass.
    if not issubclass(type(loader), DataLoader):
        return False
    assert isinstance(loader, DataLoader)
    methods = ("__iter__", "_get_iterator", "_index_sampler")
    return (
        all(getattr(type(loader), name) is getattr(DataLoader, name) for name in methods)
        and not isinstance(loader.dataset, IterDataPipe | MapDataPipe)
        and (getattr(loader, "in_order", True) or not loader.num_workers)
    )


def can_skip(loader: Any) -> bool:
    """Whether a `ResumableIterator` can iterate it: no other has started its persistent workers."""
    return is_ordinary(loader) and isinstance(loader._iterator, ResumableIterator | None)


def has_persistent_workers(iterator: object) -> bool:
    """Whether it is the iterator of a `DataLoader` that gives the same one for every pass."""
    is_torchs = type(iterator).__module__ == DataLoader.__module__
    return isinstance(iterator, ResumableIterator) or (is_torchs and iterator._persistent_workers)  # type: ignore[attr-defined]


def kept_iterator(loader: DataLoader[Any]) -> Any:
    """The iterator that a loader keeps between passes, as for persistent workers, or None."""
    return loader._iterator


def keep_iterator(loader: DataLoader[Any], iterator: "ResumableIterator | None") -> None:
    """Give a loader with persistent workers another iterator, and end the workers of its own."""
    if isinstance(loader._iterator, ResumableIterator):
        loader._iterator.terminate()
    loader._iterator = iterator  # type: ignore[assignment]


def progress_of(loader: DataLoader[Any]) -> tuple[int, int]:
    """A value that changes whenever the iterator that a loader keeps is used."""
    iterator = loader._iterator
    if isinstance(iterator, ResumableIterator):
        iterator = iterator._iterator
    return (0, 0) if iterator is None else (id(iterator._sampler_iter), iterator._num_yielded)


def finish_loading(loader: DataLoader[Any]) -> None:
    """Make a `StatefulDataLoader` apply a loaded state now, and start its next pass afresh.

    By itself it applies the state when the next pass starts, and then continues the saved pass.
    """
    loader.state_dict()  # type: ignore[attr-defined]
    if "_initial_iter_for_state_dict" in vars(loader):
        vars(loader)["_initial_iter_for_state_dict"] = False


def without_persistence(loader: Any) -> Any:
    """A loader with the same data, whose workers end with its pass."""
    if not can_skip(loader) or not loader.persistent_workers:
        return loader
    clone = copy.copy(loader)
    vars(clone).update(persistent_workers=False, _iterator=None)
    return clone


def is_waiting_for_worker(frame: FrameType | None) -> bool:
    """Whether the code that a signal interrupted was waiting for a worker's batch."""
    while frame is not None and frame.f_code.co_name != "_try_get_data":
        frame = frame.f_back
    return frame is not None


class ResumableIterator:
    """Replaces a `DataLoader`'s iterator, and can start at any batch with its workers as they were.

    Args:
        state_type: Captures and restores the state of a worker.
        workers: The state with which each worker starts, by its number.
        seed_state: The `seed_state` of persistent workers that an earlier pass started. The new
            ones get the same seed, and nothing is drawn for it.
    """

    def __init__(
        self,
        state_type: type[WorkerState],
        workers: Mapping[int, Any] | None = None,
        seed_state: bytes | None = None,
    ) -> None:
        self.workers = dict(workers or {})
        """Each worker's state, as of the latest batch that was taken from it."""
        self.seed_state = seed_state
        """The state of the generator from which the workers' seed was drawn."""
        self._state_type = state_type
        self._iterator: Any = None
        self._worker_count = 0

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._iterator)

    def __next__(self) -> Any:
        if not self._worker_count:
            return next(self._iterator)
        batch, report = next(self._iterator)
        self.workers[report.worker] = report.state
        return batch

    def start(self, loader: DataLoader[Any], skip: int = 0) -> None:
        """Start the workers, and a pass at the batch whose index is `skip`."""
        self._worker_count = loader.num_workers
        self._sampler = _SkippingSampler(loader._index_sampler)
        clone = copy.copy(loader)
        vars(clone)["batch_sampler" if loader._auto_collation else "sampler"] = self._sampler
        clone._iterator = None
        if self._worker_count:
            hooks = _WorkerHooks(
                loader.worker_init_fn, loader.collate_fn, self._state_type, dict(self.workers)
            )
            clone.worker_init_fn, clone.collate_fn = hooks.start, hooks.collate
        seed_state = self.seed_state
        if seed_state is not None:
            clone.generator = torch.Generator()
            clone.generator.set_state(torch.frombuffer(bytearray(seed_state), dtype=torch.uint8))
        drawn_from = (clone.generator or torch.default_generator).get_state().numpy().tobytes()
        # A reset calls `iter` on an `IterableDataset` a second time, and it has no sampler to skip.
        is_map_style = not isinstance(loader.dataset, IterableDataset)
        if self._worker_count and is_map_style and (skip or seed_state):
            self._start_workers_only(clone, is_first_pass=seed_state is None)
            self._reset_and_skip(clone, skip)
        else:
            self._iterator = iter(clone)
            self._sampler.skip(skip)
        self.seed_state = drawn_from

    def skip(self, count: int) -> None:
        """Skip batches without loading them. Only for a loader with no workers."""
        self._sampler.skip(count)

    def _reset(self, loader: DataLoader[Any]) -> None:
        """A loader with persistent workers calls this to start each pass."""
        if self._iterator is None:
            self.start(loader)
        else:
            self._iterator._reset(loader)

    @property
    def latest_indices(self) -> Any:
        """What the sampler gave last."""
        return self._sampler.latest

    @property
    def prefetched(self) -> int:
        """How many batches the workers were asked for that have not been taken."""
        if self._iterator is None or not self._worker_count:
            return 0
        return int(self._iterator._send_idx - self._iterator._rcvd_idx)

    def has_dead_workers(self) -> bool:
        return not all(worker.is_alive() for worker in self._processes())

    def drain(self) -> None:
        """End the pass and take its prefetched batches, which brings `workers` up to date."""
        if count := self.prefetched:
            self._sampler.stop()
        for _ in range(count):
            with suppress(Exception):  # a plain loop would never have seen these batches' errors
                next(self)

    def terminate(self) -> None:
        """End the workers without waiting for them to finish a batch."""
        if workers := self._processes():
            for worker in workers:
                worker.terminate()
            with suppress(Exception):
                self._iterator._shutdown_workers()

    def _processes(self) -> list[Any]:
        has_workers = self._iterator is not None and self._worker_count
        return list(self._iterator._workers) if has_workers else []

    def _start_workers_only(self, clone: DataLoader[Any], *, is_first_pass: bool) -> None:
        self._sampler.is_paused = True
        # A new iterator calls `iter` on its sampler once before it draws the workers' seed, and
        # drops the result. A sampler may draw in that call, so a first pass must repeat it.
        self._sampler.unused_starts = int(is_first_pass)
        self._iterator = iter(clone)
        self._sampler.is_paused = False

    def _reset_and_skip(self, clone: DataLoader[Any], skip: int) -> None:
        # The reset restarts the cycle of workers and then prefetches. The skip goes in between.
        self._sampler.before_first = partial(self._skip_batches_and_workers, skip)
        try:
            self._iterator._reset(clone)
        finally:
            self._sampler.before_first = None  # a reference cycle would delay the workers' end

    def _skip_batches_and_workers(self, count: int) -> None:
        self._sampler.skip(count)
        for _ in range(count % self._worker_count):  # so each batch goes to its original worker
            next(self._iterator._worker_queue_idx_cycle)


class _SkippingSampler:
    """Wraps a loader's sampler, so that it can be skipped, paused and stopped."""

    def __init__(self, sampler: Any) -> None:
        self.latest: Any = None
        self.is_paused = False
        self.unused_starts = 0
        self.before_first: Callable[[], None] | None = None
        self._sampler = sampler
        self._remaining: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if not self.is_paused:
            self._remaining = iter(self._sampler)
            return self._indices()
        if self.unused_starts:
            self.unused_starts -= 1
            iter(self._sampler)
        return iter(())

    def skip(self, count: int) -> None:
        for index in islice(self._remaining, count):
            self.latest = index

    def stop(self) -> None:
        self._remaining = iter(())

    def _indices(self) -> Iterator[Any]:
        if self.before_first is not None:
            self.before_first()
        while (index := next(self._remaining, self)) is not self:
            self.latest = index
            yield index


@dataclass
class _WorkerReport:
    """Sent with each batch. It is no tuple, so that the pinning thread does not search it."""

    worker: int
    state: Mapping[str, Any]


@dataclass
class _WorkerHooks:
    """Wraps `worker_init_fn` and `collate_fn`. Each worker process has its own copy."""

    own_start: Callable[[int], None] | None
    own_collate: Collate
    state_type: type[WorkerState]
    saved: Mapping[int, Any]
    state: WorkerState = field(init=False)

    def start(self, worker: int) -> None:
        if self.own_start is not None:
            self.own_start(worker)
        self.state = self.state_type(self.own_collate, self.saved.get(worker, {}))

    def collate(self, samples: Any) -> tuple[Any, _WorkerReport]:
        batch, worker = self.own_collate(samples), get_worker_info()
        assert worker is not None
        return batch, _WorkerReport(worker.id, self.state.capture())
