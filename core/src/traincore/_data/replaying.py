"""Resuming a pass over any iterable, by running it again."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from traincore._data.checksums import checksum_of_batch
from traincore._data.contents import WORKERS
from traincore._data.passes import LoaderPass
from traincore._data.states import StateDictState, ValueState, WorkersState
from traincore._state.trees import copy_tree

_ELEMENTS_PER_FETCH = 16
OTHER_ORDER = (
    "the loader gives other batches than before. Seed whatever decides its order, and call any "
    "set_epoch at the top of the epoch"
)


class ReplayingPass(LoaderPass):
    """Resumes any iterable: it is run again from the start of the pass, and done batches dropped.

    A loader that reads one batch ahead has already made its next batch, with the generators as
    they were a step ago. So if a loader draws random numbers, the generators are captured before
    each fetch, and the replay gives the last two fetches what they had.
    """

    method = "Replayed"
    replays = True

    _first_checksum: int | None = None
    _last_fetches: deque[tuple[Mapping[str, Any], int]]
    """For each of the last two fetches: the generators before it, and a checksum of its batch."""
    _states_at_start: Mapping[str, Any]

    def start(self) -> None:
        self._last_fetches = deque(maxlen=2)
        self._states_at_start = {
            path: copy_tree(state.live.capture()) if state.is_used else None
            for path, state in self._states.items()
            if isinstance(state.live, WorkersState | StateDictState)
        }
        super().start()

    def resume(self, saved: Mapping[str, Any]) -> None:
        self._first_checksum = saved.get("first")
        self._last_fetches = deque(saved.get("last_fetches", ()), maxlen=2)
        self._states_at_start = saved.get("states", {WORKERS: saved.get("earlier_workers")})
        super().resume(saved)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "first": self._first_checksum,
            "last_fetches": list(self._last_fetches),
            "states": dict(self._states_at_start),
        }

    def leave(self) -> None:
        # Only the loader's own workers: a wrapper of the script's may go on with their batches.
        workers = self._contents.states.get(WORKERS)
        if isinstance(workers, WorkersState) and self._signals.received is None:
            workers.drain()
        super().leave()

    def _open(self) -> Iterator[Any]:
        for path, workers in self._contents.states.items():
            if isinstance(workers, WorkersState):
                if self._signals.received is not None and workers.iterator is not None:
                    workers.restore(self._states_at_start.get(path))  # they may be dying of it
                workers.track()
        return super()._open()

    def _reopen(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Any]:
        for path, state in self._contents.states.items():
            if path in self._states_at_start and (path == WORKERS or self._is_used(path)):
                state.restore(self._states_at_start[path])
        self._restore(self._at_start)
        iterator = self._open()
        self._replay(iterator, now)
        if saved.get("has_ended"):
            next(iterator, None)  # so that the loader's code after its last batch is not run twice
        return self._watched(iterator) if self._last_fetches or self.fetched == 1 else iterator

    def _can_restart(self) -> bool:
        return not isinstance(self._loader, Iterator)

    def _on_first_batch(self, batch: Any) -> None:
        self._first_checksum = checksum_of_batch(batch)
        if self._capture() != self._at_start:
            self._iterator = self._watched(self._iterator)

    def _watched(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Capture the generators before each fetch, unless the first fetch draws nothing."""
        before = self._capture()
        for batch in iterator:
            if not self._last_fetches and self._capture() == before:
                yield batch
                yield from iterator
                return
            self._last_fetches.append((before, checksum_of_batch(batch, _ELEMENTS_PER_FETCH)))
            yield batch
            before = self._capture()

    def _replay(self, iterator: Iterator[Any], now: Mapping[str, Any]) -> None:
        if not self.fetched:
            return
        self._restore(self._at_first_fetch)
        first = [checksum_of_batch(batch) for batch in islice(iterator, 1)]
        obstacle = self._obstacle()
        is_known = self._first_checksum is not None
        if (is_known and first != [self._first_checksum]) or (obstacle and not any(first)):
            self._warn_inexact(obstacle or OTHER_ORDER)
            self._stop_warning()
        after_first, checksums = self._capture(), []
        last_fetches = list(self._last_fetches)[: self.fetched - 1]
        self._discard(iterator, self.fetched - 1 - len(last_fetches))
        for before, checksum in last_fetches:
            self._restore(before)
            for batch in islice(iterator, 1):
                checksums.append((checksum, checksum_of_batch(batch, _ELEMENTS_PER_FETCH)))
        self._check_draws(after_first, checksums, now)

    def _check_draws(
        self,
        after_first: Mapping[str, Any],
        checksums: list[tuple[int, int]],
        now: Mapping[str, Any],
    ) -> None:
        """Warn if the replay drew other numbers than the pass did, unless that had no effect.

        It had none if the last batches, which were fetched with the right numbers, are the same.
        """
        if any(each is not self._loader for each in self._contents.dataloaders):
            checksums = checksums[-1:]  # a wrapper may have made the earlier one before its fetch
        are_same = all(before == after for before, after in checksums)
        can_tell = any(before for before, _ in checksums) or self._is_map_style()
        after = self._capture()
        shared = [name for name in after if after[name] not in (after_first[name], now[name])]
        if shared and not (are_same and can_tell):
            self._warn_inexact(
                f"the loader and the loop draw in turn from one generator ({shared[0]}), so a "
                "loader that shuffles as it goes is not replayed alike. "
                "Give it a generator of its own"
            )
        elif not are_same:
            self._warn_inexact(OTHER_ORDER)

    def _obstacle(self) -> str | None:
        """Why the loader may not be as this pass first found it."""
        for path, state in self._states.items():
            if state.live is not None and (state.passes > 1 or path in self._states_at_start):
                saved = self._states_at_start.get(path, state.saved)
                if not isinstance(state.live, ValueState) and (why := state.live.obstacle(saved)):
                    return why
        return None

    def _is_map_style(self) -> bool:
        is_loader = isinstance(self._loader, DataLoader)
        return is_loader and not isinstance(self._loader.dataset, IterableDataset)
