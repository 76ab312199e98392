"""Three ways to take up a pass in its middle: skip, replay, or trust the loader."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from traincore._data import inspection
from traincore._data.memory import Slot
from traincore._data.tracked import Tracked, tracked_workers
from traincore._signals import SignalHandler
from traincore._state import generators
from traincore._state.trees import copy_tree

_SIGNS_OF_DEAD_WORKERS = (RuntimeError, OSError, EOFError)
_OTHER_ORDER = (
    "the loader gives other batches than before. Seed whatever decides its order, and call any "
    "set_epoch at the top of the epoch"
)


class Source:
    """One pass over a loader. As it is, it serves a run that saves no checkpoints."""

    replays = False
    """Whether taking it up again runs the user's loading code for the batches already done."""

    def __init__(
        self,
        loader: Any,
        slot: Slot | None,
        kept_generators: Callable[[], dict[str, Any]],
        signals: SignalHandler,
        warn_inexact: Callable[[str], None],
    ) -> None:
        self.slot = slot
        self._loader = loader
        self._kept_generators = kept_generators
        self._signals = signals
        self._warn_inexact = warn_inexact
        self._fetched = 0
        self._was_revived = False
        self._at_start: Mapping[str, Any] = {}
        self._iterator: Iterator[Any] = iter(())

    def batches(self) -> Iterator[Any]:
        """The rest of the pass. Workers that die of the run's own signal are started again."""
        while True:
            try:
                if self._signals.received is not None:
                    self._check_workers()
                batch = next(self._iterator)
            except StopIteration:
                return
            except _SIGNS_OF_DEAD_WORKERS as error:
                self._allow_revival(error)
                self.resume(self.state_dict())
                continue
            self._fetched += 1
            if self._fetched == 1:
                self._signals.guard_against_dying_workers()
                self._see_first(batch)
            yield batch

    def start(self) -> None:
        self._at_start = generators.capture(self._generators())
        try:
            self._iterator = self._open()
        except _SIGNS_OF_DEAD_WORKERS as error:
            self._allow_revival(error)
            generators.restore(self._generators(), self._at_start)
            self._iterator = self._open()
        self._signals.guard_against_dying_workers()

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Go to a saved batch, and leave every generator as it is now."""
        self._fetched, self._at_start = saved["fetched"], saved["at_start"]
        now = generators.capture(self._generators())
        generators.restore(self._generators(), self._at_start)
        if saved["method"] == type(self).__name__:
            self._iterator = self._reopen(saved, now)
        else:
            self._warn_inexact("the loader is of another kind than before")
            self._iterator = Source._reopen(self, saved, now)
        generators.restore(self._generators(), now)
        self._signals.guard_against_dying_workers()

    def state_dict(self) -> dict[str, Any]:
        method = type(self).__name__
        return {"method": method, "fetched": self._fetched, "at_start": self._at_start}

    def leave(self) -> None:
        """The pass was left before its end."""

    def release(self) -> None:
        """Let the loader's workers end, though a traceback may keep this object alive."""
        self._iterator = iter(())

    def _reopen(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Any]:
        """The generators are as at the start of the pass. `now` has them as they will be."""
        iterator = self._open()
        self._discard(iterator, self._fetched)
        return iterator

    def _open(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self._loader)
        return iterator

    def _see_first(self, batch: Any) -> None:
        pass

    def _check_workers(self) -> None:
        pass

    def _can_start_again(self) -> bool:
        return False

    def _allow_revival(self, error: BaseException) -> None:
        if not self._signals.arrives_soon():
            raise error
        if self._was_revived or not self._can_start_again():
            raise self._signals.exception() from error
        self._was_revived = True

    def _generators(self) -> dict[str, Any]:
        own = inspection.own_generators(self._loader)
        return self._kept_generators() | {f"loader/{i}": each for i, each in enumerate(own)}

    def _discard(self, iterator: Iterator[Any], count: int) -> None:
        if sum(1 for _ in islice(iterator, count)) < count:
            self._warn_inexact("the loader has fewer batches than were already done")


class Trusted(Source):
    """A loader with `state_dict` keeps its own position."""

    def _reopen(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Any]:
        assert self.slot is not None
        if getattr(self._loader, "num_workers", 0):
            self._warn_inexact(
                "the loader keeps its own position, but perhaps not its workers' generators"
            )
        self._loader.load_state_dict(copy_tree(self.slot.own_state))
        return self._open()


class Replayed(Source):
    """Any iterable: it is run again from the start of the pass, and the done batches dropped."""

    replays = True
    _first: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"first": self._first}

    def _see_first(self, batch: Any) -> None:
        self._first = inspection.fingerprint(batch)

    def _can_start_again(self) -> bool:
        return not isinstance(self._loader, Iterator)

    def _reopen(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Any]:
        iterator = self._open()
        self._replay(iterator, saved, now)
        return iterator

    def _replay(
        self, iterator: Iterator[Any], saved: Mapping[str, Any], now: Mapping[str, Any]
    ) -> None:
        for batch in islice(iterator, min(self._fetched, 1)):
            self._see_first(batch)
            if self._first != saved["first"]:
                self._warn_inexact(_OTHER_ORDER)
        after_first = generators.capture(self._generators())
        self._discard(iterator, max(self._fetched - 1, 0))
        for name, state in generators.capture(self._generators()).items():
            if state not in (after_first[name], now[name]):
                self._warn_inexact(
                    f"the loader and the loop draw in turn from one generator ({name}), so a "
                    "loader that shuffles as it goes is not replayed alike. "
                    "Give it a generator of its own, seeded in each pass"
                )


class Skipped(Replayed):
    """An ordinary `DataLoader`: its sampler skips, so no done sample is loaded again.

    An `IterableDataset` has no sampler to skip in, so it is replayed, by the same workers.
    """

    _earlier_workers: Mapping[str, Any] | None = None
    """Persistent workers as this pass found them, if an earlier pass started them."""

    @property
    def replays(self) -> bool:  # type: ignore[override]
        return isinstance(self._loader.dataset, IterableDataset)

    def state_dict(self) -> dict[str, Any]:
        tracked = self._tracked()
        return super().state_dict() | {
            "order": tracked.order(),
            "worker_count": self._loader.num_workers,
            "workers": dict(tracked.workers),
            "earlier_workers": self._earlier_workers,
        }

    def leave(self) -> None:
        if self._loader.persistent_workers and self._signals.received is None:
            self._tracked().drain()

    def _tracked(self) -> Tracked:
        assert isinstance(self._iterator, Tracked)
        return self._iterator

    def _see_first(self, batch: Any) -> None:
        if self.replays:
            super()._see_first(batch)

    def _check_workers(self) -> None:
        if self._tracked().has_dead_workers():
            raise RuntimeError("A DataLoader worker ended with the signal.")

    def _open(self) -> Iterator[Any]:
        running = tracked_workers(self._loader)
        if running is not None:
            self._earlier_workers = {"birth": running.birth, "workers": dict(running.workers)}
            if self._signals.received is None:  # else they may be dying of it
                return super()._open()
            running.abandon()
        elif self.slot is not None and self._loader.persistent_workers:
            self._earlier_workers = self.slot.workers
        return Tracked(self._loader, **(self._earlier_workers or {}))

    def _reopen(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Any]:
        for old in (self._iterator, tracked_workers(self._loader)):
            if isinstance(old, Tracked):
                old.abandon()
        same_workers = saved["worker_count"] == self._loader.num_workers
        if not same_workers:
            self._warn_inexact("the loader has another number of workers than before")
        earlier = saved["earlier_workers"] if self._loader.persistent_workers else None
        self._earlier_workers = earlier
        if self.replays:
            tracked = Tracked(self._loader, **(earlier or {}))
            self._replay(tracked, saved, now)
            return tracked
        birth = earlier["birth"] if earlier else None
        tracked = Tracked(self._loader, skip=self._fetched, workers=saved["workers"], birth=birth)
        if same_workers and tracked.order() != saved["order"]:
            self._warn_inexact(_OTHER_ORDER)
        return tracked
