"""One pass over a loader, and the three ways to resume it: replay, skip, or load a `state_dict`."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from traincore._compat import streaming
from traincore._compat.dataloader import ResumableIterator, keep_iterator
from traincore._data.accumulation import length_of
from traincore._data.checksums import checksum_of_batch, checksum_of_indices
from traincore._data.contents import STATE_DICT, WORKERS, LoaderContents
from traincore._data.states import StateDictState, ValueState, WorkersState
from traincore._data.tracker import TrackedLoader
from traincore._data.workers import WorkerValues, watching_workers, workers_may_have_changed
from traincore._signals import SignalHandler
from traincore._state import generators
from traincore._state.trees import copy_tree

LONGEST_REPLAY = 10_000
"""The most batches that are replayed for a loader whose own `state_dict` is not exact."""

_ERRORS_OF_DEAD_WORKERS = (RuntimeError, OSError, EOFError)
_ELEMENTS_PER_FETCH = 16
_OTHER_ORDER = (
    "the loader gives other batches than before. Seed whatever decides its order, and call any "
    "set_epoch at the top of the epoch"
)


class LoaderPass:
    """One pass over a loader. This base class serves a run that saves no checkpoints."""

    method = "Source"
    """How a checkpoint names the class."""
    replays = False
    """Whether resuming it has run the script's loading code for batches that were done."""

    def __init__(
        self,
        contents: LoaderContents,
        tracked: TrackedLoader | None,
        run_generators: Mapping[str, Any],
        signals: SignalHandler,
        warn_inexact: Callable[[str], None],
    ) -> None:
        self.tracked = tracked
        self.fetched = 0
        """How many batches of this pass have been taken, over all attempts."""
        self.has_other_batch_size = False
        """A resume found another batch size, and has warned of it."""
        self._contents = contents
        self._loader = contents.loader
        self._states = dict(tracked.states) if tracked else {}
        own = {f"loader/{index}": each for index, each in enumerate(contents.own_generators)}
        self._generators = {**run_generators, **own}
        self._values = {
            path: state
            for path, state in contents.states.items()
            if isinstance(state, ValueState) and not path.startswith("generator/")
        }
        self._signals = signals
        self._warn_inexact = warn_inexact
        self._batch_size, self._length = contents.batch_size, length_of(contents.loader)
        self._has_restarted = self._has_ended = False
        self._at_start: Mapping[str, Any] = {}
        self._at_first_fetch: Mapping[str, Any] = {}
        self._iterator: Iterator[Any] = iter(())

    def batches(self) -> Iterator[Any]:
        """The rest of the pass. Workers that die of the run's own signal are started again."""
        while True:
            try:
                if self._signals.received is not None:
                    self._check_workers()
                batch = next(self._iterator)
            except StopIteration:
                self._end()
                return
            except _ERRORS_OF_DEAD_WORKERS as error:
                self._raise_unless_restartable(error)
                self.resume(self.state_dict())
                continue
            self.fetched += 1
            if self.fetched == 1:
                self._signals.guard_against_dying_workers()
                self._on_first_batch(batch)
            yield batch

    def start(self) -> None:
        self._at_start = self._capture()
        try:
            self._iterator = self._open()
        except _ERRORS_OF_DEAD_WORKERS as error:
            self._raise_unless_restartable(error)
            self._restore(self._at_start)
            self._iterator = self._open()
        self._signals.guard_against_dying_workers()

    def note_first_fetch(self) -> None:
        """Call this if the script ran since `start`. A sampler shuffles only at the first fetch."""
        now = self._capture()
        self._at_first_fetch = {k: v for k, v in now.items() if v != self._at_start.get(k)}

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Go to a saved batch, and leave every generator as it is now."""
        self._at_first_fetch = saved.get("at_first_fetch", {})
        self.fetched, self._at_start = saved["fetched"], saved["at_start"]
        if saved.get("batch_size") and self._batch_size not in (None, saved["batch_size"]):
            self._change_batch_size(saved)
        now = self._capture()
        self._restore(self._at_start)
        if saved["method"] == self.method:
            self._iterator = self._reopen(saved, now)
        else:
            self._warn_inexact("the loader is of another kind than before")
            self._iterator = self._open()
            self._discard(self._iterator, self.fetched)
            self.replays = True
        self._restore(now)
        self._signals.guard_against_dying_workers()

    def state_dict(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "fetched": self.fetched,
            "at_start": self._at_start,
            "at_first_fetch": self._at_first_fetch,
            "batch_size": self._batch_size,
            "is_complete": self._has_ended or self.fetched == self._length,
            "has_ended": self._has_ended,  # `accumulate=` may fetch to the end of a pass early
        }

    def leave(self) -> None:
        """The script has left the pass before its end."""
        self.release()

    def release(self) -> None:
        """Let the loader's workers end, though a traceback may keep this object alive."""
        self._end()
        self._iterator = iter(())

    def _open(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self._loader)
        return iterator

    def _reopen(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Any]:
        """The generators are as at the start of the pass. `now` has them as they will be."""
        raise NotImplementedError

    def _end(self) -> None:
        if self.tracked is not None and not self._has_ended:
            self.tracked.end_pass()
        self._has_ended = True

    def _on_first_batch(self, batch: Any) -> None:
        pass

    def _check_workers(self) -> None:
        pass

    def _can_restart(self) -> bool:
        return False

    def _raise_unless_restartable(self, error: BaseException) -> None:
        if not self._signals.arrives_soon():
            raise error
        if self._has_restarted or not self._can_restart():
            raise self._signals.exception() from error
        self._has_restarted = True

    def _capture(self) -> dict[str, Any]:
        """The state of every generator and epoch counter that the loader can use."""
        values = {path: value.capture() for path, value in self._values.items()}
        return generators.capture(self._generators) | values

    def _restore(self, states: Mapping[str, Any]) -> None:
        generators.restore(self._generators, states)
        for path in self._values.keys() & states.keys():
            # A counter that only the script sets is the script's to set again.
            if not self._values[path].is_counter or self._is_used(path):
                self._values[path].restore(states[path])

    def _is_used(self, path: str) -> bool:
        self._states[path].note_use()
        return self._states[path].is_used

    def _discard(self, iterator: Iterator[Any], count: int) -> None:
        if sum(1 for _ in islice(iterator, count)) < count:
            self._warn_inexact("the loader has fewer batches than were already done")

    def _change_batch_size(self, saved: Mapping[str, Any]) -> None:
        """Keep the position in samples, rounded down, and say so in place of other warnings."""
        self.has_other_batch_size = True
        old, new = saved["batch_size"], self._batch_size
        assert new is not None
        self.fetched, repeated = divmod(saved["fetched"] * old, new)
        if saved["is_complete"]:
            self.fetched, repeated = self._length or self.fetched + 1, 0
        repeats = f"repeats {repeated} of them" if repeated else "repeats none"
        if self._keeps_own_position(saved):
            outcome = "It goes on from the loader's own position, and may skip or repeat samples"
        else:
            outcome = f"If the samples' order is the same, it skips those done, but {repeats}"
        self._warn_inexact(
            f"batch_size was {old} and is now {new}, with {saved['fetched']} batches of a pass "
            f"done. {outcome}. Change batch_size at the end of an epoch to avoid this"
        )
        self._warn_inexact = lambda reason: None

    def _keeps_own_position(self, saved: Mapping[str, Any]) -> bool:
        return False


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
            self._warn_inexact(obstacle or _OTHER_ORDER)
            self._warn_inexact = lambda reason: None  # the other checks would repeat it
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
            self._warn_inexact(_OTHER_ORDER)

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
            self._warn_inexact = lambda reason: None  # the other checks would repeat it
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
            self._warn_inexact(_OTHER_ORDER)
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


class StatefulPass(ReplayingPass):
    """Resumes a loader from its own `state_dict`, or replays it where that is not exact."""

    method = "Trusted"

    _loaded_at = 0
    """The batch at which a resume loaded the `state_dict`, if one did."""
    _stream_draws = False
    _after_opening: Mapping[str, Any] | None = None

    def start(self) -> None:
        super().start()
        if self._contents.streams:
            self._after_opening = self._capture()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state |= {"left_out": self._left_out_of_state_dict(), "stream_draws": self._stream_draws}
        if self._contents.is_proxy:  # the loader inside it is one batch further
            state["position"] = self._loader.state_dict()
        return state

    def _open(self) -> Iterator[Any]:
        is_dataloader = isinstance(self._loader, DataLoader) and not self._contents.is_proxy
        with watching_workers(self._loader) if is_dataloader else nullcontext():
            return super()._open()

    def _reopen(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Any]:
        self.replays = not self._keeps_own_position(saved)
        self._stream_draws = saved.get("stream_draws", False)
        if self.replays:
            return super()._reopen(saved, now)
        if saved.get("left_out"):
            self._warn_inexact(
                f"the loader's state_dict leaves out {saved['left_out']}, and its pass has gone "
                f"beyond the {LONGEST_REPLAY:,} batches that would be replayed instead"
            )
        elif getattr(self._loader, "num_workers", 0) and not self._were_workers_watched(saved):
            self._warn_inexact(
                "the loader keeps its own position, but perhaps not its workers' generators"
            )
        self._loaded_at, position = saved["fetched"], self._states[STATE_DICT].saved
        if saved.get("has_ended"):
            self._contents.states[STATE_DICT].restore(position)
            return iter(())
        self._loader.load_state_dict(copy_tree(saved.get("position", position)))
        return self._open()

    def _end(self) -> None:
        if self._loaded_at and not self._has_ended:
            for stream in self._contents.streams:
                streaming.forget_position(stream)
        super()._end()

    def _on_first_batch(self, batch: Any) -> None:
        self._stream_draws = self._after_opening not in (None, self._capture())
        if self._left_out_of_state_dict():
            super()._on_first_batch(batch)
        else:
            self._first_checksum = checksum_of_batch(batch)  # its workers may yet draw

    def _can_restart(self) -> bool:
        return False

    def _keeps_own_position(self, saved: Mapping[str, Any]) -> bool:
        # With another batch size, a position that is counted in batches would skip samples.
        is_inexact = saved.get("left_out") or self.has_other_batch_size
        return not is_inexact or saved["fetched"] > LONGEST_REPLAY

    def _were_workers_watched(self, saved: Mapping[str, Any]) -> bool:
        return "left_out" in saved and isinstance(self._loader, DataLoader)

    def _left_out_of_state_dict(self) -> str | None:
        """What a resume from the loader's `state_dict` would lose, if anything."""
        loader, streams = self._loader, self._contents.streams
        if any(map(streaming.has_shuffle_buffer, streams)):
            return "the samples in its shuffle buffer"
        if self._contents.is_proxy:
            return "the batch that it has read ahead"
        if self._stream_draws:  # it goes back a little way from its position, and draws again
            return "the random numbers that its latest samples drew"
        if not isinstance(loader, DataLoader) or not loader.num_workers:
            return None
        if workers_may_have_changed(loader):
            return "its workers' generators"
        # A worker's copy of a stream keeps a loaded position for its later passes, and does not
        # report that position until it has given a batch.
        is_just_loaded = self._loaded_at and self.fetched < self._loaded_at + loader.num_workers
        if streams and (loader.persistent_workers or is_just_loaded):
            return "its workers' positions"
        return None
