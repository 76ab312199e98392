"""One pass over a loader. Its subclasses resume it by replaying, skipping or `state_dict`."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from traincore._data.accumulation import length_of
from traincore._data.contents import LoaderContents
from traincore._data.states import ValueState
from traincore._data.tracker import TrackedLoader
from traincore._signals import SignalHandler
from traincore._state import generators

_ERRORS_OF_DEAD_WORKERS = (RuntimeError, OSError, EOFError)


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
        if saved.get("is_between_syncs"):
            self._warn_inexact(
                "it was saved inside a group of batches that Accelerate accumulates, and "
                "Accelerate counts from 0 again. Pass its gradient_accumulation_steps to "
                "run.train as accumulate="
            )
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
            "is_between_syncs": self.is_between_syncs(),
            "is_complete": self._has_ended or self.fetched == self._length,
            "has_ended": self._has_ended,  # `accumulate=` may fetch to the end of a pass early
        }

    def is_between_syncs(self) -> bool:
        """Whether `Accelerator.accumulate` is inside a group of this loader's batches.

        The accelerator counts those batches itself, where no checkpoint can restore the count.
        """
        gradients = (
            getattr(self._loader, "gradient_state", None) if self._contents.is_proxy else None
        )
        return not getattr(gradients, "sync_gradients", True)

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
        self._stop_warning()

    def _keeps_own_position(self, saved: Mapping[str, Any]) -> bool:
        return False

    def _stop_warning(self) -> None:
        """The cause has been named, and the later checks would only report its effects."""
        self._warn_inexact = lambda reason: None
