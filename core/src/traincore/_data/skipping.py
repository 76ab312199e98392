"""Resuming a pass over an ordinary `DataLoader`, by skipping in its sampler."""

from collections.abc import Iterator, Mapping
from typing import Any

from traincore._compat.dataloader import ResumableIterator, keep_iterator
from traincore._data.checksums import checksum_of_indices
from traincore._data.contents import WORKERS
from traincore._data.replaying import OTHER_ORDER, ReplayingPass
from traincore._data.workers import WorkerValues


class SkippingPass(ReplayingPass):
    """Resumes an ordinary `DataLoader`: its sampler skips, so no done sample is loaded again.

    An `IterableDataset` has no sampler to skip in, so it is replayed.
    """

    method = "Skipped"

    _resumable: ResumableIterator | None = None

    def state_dict(self) -> dict[str, Any]:
        assert self._resumable is not None
        return super().state_dict() | {
            "order": self._order(),
            "worker_count": self._loader.num_workers,
            "workers": dict(self._resumable.workers),
        }

    def release(self) -> None:
        super().release()
        self._resumable = None

    def _open(self) -> Iterator[Any]:
        if self._loader.persistent_workers:
            iterator = super()._open()
            assert isinstance(iterator, ResumableIterator)
        else:
            iterator = ResumableIterator(WorkerValues)
            iterator.start(self._loader)
        self._resumable = iterator
        return iterator

    def _reopen(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Any]:
        if self._resumable is not None:
            self._resumable.terminate()
        if saved["worker_count"] != self._loader.num_workers:
            self._warn_inexact("the loader has another number of workers than before")
            self._stop_warning()
        has_late_values = any(each.get("late") for each in saved["workers"].values())
        self.replays = has_late_values or not self._is_map_style()
        if self.replays:
            return super()._reopen(saved, now)
        is_persistent = self._loader.persistent_workers
        earlier = (is_persistent and self._states_at_start.get(WORKERS)) or {}
        self._resumable = ResumableIterator(WorkerValues, saved["workers"], earlier.get("birth"))
        if is_persistent:
            keep_iterator(self._loader, self._resumable)
        if self._loader.num_workers:
            self._resumable.start(self._loader, skip=self.fetched)
        else:
            self._resumable.start(self._loader)
            self._restore(self._at_first_fetch)
            self._resumable.skip(self.fetched)
        if self._order() != saved["order"]:
            self._warn_inexact(OTHER_ORDER)
        return self._resumable

    def _on_first_batch(self, batch: Any) -> None:
        assert self._resumable is not None
        has_late_values = any(each.get("late") for each in self._resumable.workers.values())
        if has_late_values or not self._is_map_style():
            super()._on_first_batch(batch)

    def _check_workers(self) -> None:
        if self._resumable is not None and self._resumable.has_dead_workers():
            raise RuntimeError("A DataLoader worker ended with the signal.")

    def _order(self) -> int:
        """A checksum of the latest indices, which tells whether a resume found the same order."""
        assert self._resumable is not None
        latest = self._resumable.latest_indices
        return checksum_of_indices(latest if isinstance(latest, list | tuple) else [latest])
