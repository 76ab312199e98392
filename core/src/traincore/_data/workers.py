"""What runs inside a `DataLoader`'s worker processes to save, or to watch, their state."""

import multiprocessing
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from traincore._data import traversal
from traincore._data.values import LoaderValue, values_in
from traincore._state import generators

_flags: weakref.WeakKeyDictionary[DataLoader[Any], Any] = weakref.WeakKeyDictionary()
"""For each watched loader, in shared memory: whether a worker has started, and has changed."""


class WorkerValues:
    """A worker's global generators, and the generators and epoch counters in its dataset."""

    def __init__(self, collate: Callable[[Any], Any], saved: Mapping[str, Any]) -> None:
        self._collate = collate
        self._values = self._find()
        self._at_start = self._read()
        self._has_late_values: bool | None = None
        generators.restore(generators.host_generators(), saved)
        for path in self._values.keys() & saved.keys():
            self._values[path].set(saved[path])

    def capture(self) -> dict[str, Any]:
        """The values by name, with three flags.

        `changed` says that they are not those with which a new worker starts. `late` says that the
        dataset made a generator on first use, which a new worker has no place to restore.
        `counts_epochs` says that there is an epoch counter.
        """
        if self._has_late_values is None:
            self._has_late_values = bool(self._find().keys() - self._values.keys())
        states = self._read()
        changed = self._has_late_values or states != self._at_start
        counts = any(value.name for value in self._values.values())
        return states | {"changed": changed, "late": self._has_late_values, "counts_epochs": counts}

    def _read(self) -> dict[str, Any]:
        own = {path: value.get() for path, value in self._values.items()}
        return generators.capture(generators.host_generators()) | own

    def _find(self) -> dict[str, LoaderValue]:
        worker = get_worker_info()
        assert worker is not None
        roots = [("loader.dataset", worker.dataset), ("loader.collate_fn", self._collate)]
        found = traversal.walk_loader(roots)
        return dict(value for path, thing in found for value in values_in(path, thing))


@contextmanager
def watching_workers(loader: DataLoader[Any]) -> Iterator[None]:
    """Make the workers that start inside this block report to `workers_may_have_changed`."""
    if not loader.num_workers:
        yield
        return
    if loader not in _flags:
        _flags[loader] = multiprocessing.RawArray("b", 2)
    watcher = _Watcher(loader.worker_init_fn, loader.collate_fn, _flags[loader])
    loader.worker_init_fn, loader.collate_fn = watcher.start, watcher.collate
    try:
        yield
    finally:
        loader.worker_init_fn, loader.collate_fn = watcher.own_start, watcher.own_collate


def workers_may_have_changed(loader: DataLoader[Any]) -> bool:
    """False if the loader's workers are known to have drawn no random number."""
    has_started, has_changed = _flags.get(loader, (False, False))
    return bool(loader.num_workers and (has_changed or not has_started))


@dataclass
class _Watcher:
    """Wraps `worker_init_fn` and `collate_fn`, and leaves the batches as they are."""

    own_start: Callable[[int], None] | None
    own_collate: Callable[[Any], Any]
    flags: Any
    values: WorkerValues = field(init=False)

    def start(self, worker: int) -> None:
        if self.own_start is not None:
            self.own_start(worker)
        self.values = WorkerValues(self.own_collate, {})
        self.flags[0] = True

    def collate(self, samples: Any) -> Any:
        batch = self.own_collate(samples)
        if not self.flags[1] and self.values.capture()["changed"]:
            self.flags[1] = True
        return batch
