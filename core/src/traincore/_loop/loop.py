"""The loop's three generators: epochs, a training pass and an evaluation pass."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from traincore._data.groups import with_group_sizes
from traincore._data.resumer import LoaderResumer
from traincore._data.sources import Source
from traincore._data.tracked import without_persistence
from traincore._loop.boundaries import Boundaries
from traincore._loop.counter import PassCounter
from traincore._loop.nesting import Frame, Level, Nesting
from traincore._loop.requests import Requests
from traincore._loop.timers import Timers
from traincore._metrics.recorder import Recorder
from traincore._plugins.hooks import Hooks
from traincore._ranks.base import SingleProcess
from traincore._state.registry import StateRegistry
from traincore._types.events import PassEnded, PassStarted
from traincore._types.position import Pass, Position
from traincore._utils.messages import WarnOnce
from traincore._values.means import PhaseMetrics

if TYPE_CHECKING:
    from traincore._run.run import Run

T = TypeVar("T")


@dataclass
class Loop:
    run: Run
    hooks: Hooks
    position: Position
    requests: Requests
    recorder: Recorder
    registry: StateRegistry
    loaders: LoaderResumer
    boundaries: Boundaries
    counter: PassCounter
    ranks: SingleProcess

    def __post_init__(self) -> None:
        self.nesting = Nesting()
        self.timers = Timers()
        self._training: tuple[Pass, Source] | None = None
        self._pass_was_cut = False
        self._warnings = WarnOnce()

    def state_dict(self, *, ends_epoch: bool) -> dict[str, Any]:
        state = {"trail": dict(vars(self.counter.progress)), "loaders": self.loaders.state_dict()}
        if ends_epoch or self._training is None:
            return state
        current, source = self._training
        return state | {
            "done": current.done,
            "source": self.loaders.state_of(source),
            "recorder": self.recorder.state_dict(),
        }

    def epochs(self, count: int) -> Iterator[int]:
        self.nesting.make_room_for(Level.EPOCH)
        self.loaders.before_training()
        progress = self.counter.progress
        progress.loops += 1
        if not self.counter.skip_epochs(count, progress.loops):
            return
        self.position.epochs_asked = count
        while progress.next_epoch < count and not self.boundaries.halted:
            with self._epoch(is_last=progress.next_epoch + 1 == count, loop=progress.loops):
                yield self.position.epoch
        self.position.epochs_asked = None

    def train(self, loader: Iterable[T], accumulate: int, length: int | None) -> Iterator[T]:
        """Makes as few calls as it can: a step's arithmetic leaves the caches cold for each."""
        run, hooks, outputs = self.run, self.hooks, self.run.outputs
        position, recorder, boundaries = self.position, self.recorder, self.boundaries
        frames, requests, timers = self.nesting.frames, self.requests, self.timers
        with self._training_pass(loader, accumulate, length) as opened:
            if opened is None:
                return
            current, batches, frame = opened
            left_in_group = 0
            for batch, group_size in batches:
                current.batch = current.done
                if left_in_group:
                    left_in_group -= 1
                    current.should_step = not left_in_group
                else:
                    left_in_group = group_size - 1
                    current.should_step, current.group_size = not left_in_group, group_size
                    position.step += 1
                    position.steps_begun += 1
                    if hooks.watches_batches:
                        hooks.on_step_start(run)
                if hooks.watches_batches:
                    hooks.on_batch_start(run, batch)
                yield batch
                if not frames or frames[-1] is not frame:
                    self.nesting.return_to(frame)
                if hooks.watches_batches:
                    hooks.on_batch_end(run, batch)
                outputs.clear()
                current.done += 1
                if left_in_group:
                    continue
                if hooks.watches_step_ends:
                    hooks.on_step_end(run, PhaseMetrics("train", recorder.training.entries))
                if position.step >= timers.first_step or time.monotonic() >= timers.first_time:
                    timers.call_due(position.step)
                if frames[-1] is not frame:
                    self.nesting.return_to(frame)
                recorder.end_step()
                if requests.due or position.step >= boundaries.always_from:
                    boundaries.cross(ends_epoch=False)
                    if boundaries.halted:
                        break

    def evaluate(
        self, loader: Iterable[T], name: str, length: int | None, local: bool
    ) -> Iterator[T]:
        self.nesting.make_room_for(Level.EVALUATION)
        run, hooks, outputs = self.run, self.hooks, self.run.outputs
        ranks = SingleProcess() if local else self.ranks
        ranks.exchange(f"the start of the evaluation {name!r}", None)
        undo = self.counter.fast_forward.repeat_evaluation() if self.counter.fast_forward else None
        outer_outputs = dict(outputs)
        outputs.clear()
        current, source = Pass(name, length), None

        def end(*, early: bool = False) -> None:
            if early and source is not None:
                source.leave()
            hooks.on_evaluation_finishing(run=run)
            self._announce(PassEnded, current)
            hooks.on_evaluation_end(run=run, metrics=self.recorder.end_evaluation(ranks))
            self._close_pass()
            outputs.update(outer_outputs)
            if undo is not None:
                undo()

        self.recorder.start_evaluation(name)
        self._open_pass(current)
        with self.nesting.open(Level.EVALUATION, partial(end, early=True)) as frame:
            hooks.on_evaluation_start(run=run)
            if self.counter.fast_forward is None:
                source = self.loaders.start(loader, name)
            for batch in source.batches() if source else without_persistence(loader):
                current.batch = current.done
                hooks.on_batch_start(run, batch)
                yield batch
                self.nesting.return_to(frame)
                hooks.on_batch_end(run, batch)
                outputs.clear()
                current.done += 1
        end()

    def finish(self) -> None:
        """The user's code has ended, and not by an exception."""
        self.nesting.make_room_for(Level.EPOCH)
        if self.counter.fast_forward is not None:
            self.counter.fast_forward.give_up()
        self.boundaries.warn_of_unsaved_steps()

    def release(self) -> None:
        """Let go of any open pass, so that its loader's workers end."""
        self.nesting.frames.clear()
        self._training = None
        self.loaders.release()

    @contextmanager
    def _training_pass(
        self, loader: Iterable[T], accumulate: int, length: int | None
    ) -> Iterator[tuple[Pass, Iterator[tuple[T, int]], Frame] | None]:
        """All that surrounds a pass's steps. Gives None if there is nothing to yield."""
        self.nesting.make_room_for(Level.TRAINING)
        self.loaders.before_training()
        epoch: AbstractContextManager[None] = nullcontext()
        if not self.position.in_epoch:
            if not self.counter.is_new_epoch() or self.boundaries.halted:
                yield None
                return
            epoch = self._epoch(is_last=True, loop=None)  # nothing tells whether another follows
        with epoch:
            if (opened := self._open_training(loader, length)) is None:
                yield None
                return
            current, source = self._training = opened
            expected = max((length or 0) - current.done, 0)
            batches = with_group_sizes(
                source.batches(), accumulate, expected, self._warn_of_read_ahead
            )
            end_early = partial(self._end_training, current, source, early=True)
            with self.nesting.open(Level.TRAINING, end_early) as frame:
                yield current, batches, frame
            self._pass_was_cut = self.boundaries.halted
            if current.done and length and current.done != length and not self._pass_was_cut:
                self._warn_of_wrong_length(current, accumulate)
            self._end_training(current, source, early=False)

    def _end_training(self, current: Pass, source: Source, *, early: bool) -> None:
        if early:
            source.leave()
        self.recorder.end_step()  # what a step logged before it was left
        self._announce(PassEnded, current)
        self.recorder.end_training()
        self._close_pass()
        self._training = None
        self.counter.end_pass()

    def _open_training(self, loader: object, length: int | None) -> tuple[Pass, Source] | None:
        """Returns None if the pass has nothing to yield."""
        fast_forward = self.counter.fast_forward
        if not self.counter.begin_pass() or (fast_forward is None and self.boundaries.halted):
            return None
        self.recorder.start_training()
        current = Pass("train", length)
        if fast_forward is None:
            source = self.loaders.start(loader, "train")
        else:
            self.counter.arrive()
            self.recorder.load_state_dict(fast_forward.saved["recorder"])
            if self.boundaries.halted:
                self._pass_was_cut = True
                self.recorder.end_training()
                return None
            current.done = fast_forward.saved["done"]
            source = self.loaders.resume(loader, fast_forward.saved["source"])
            if source.replays:
                fast_forward.undo()
        self._open_pass(current)
        return current, source

    @contextmanager
    def _epoch(self, *, is_last: bool, loop: int | None) -> Iterator[None]:
        def end_early() -> None:
            if loop is not None:
                self.counter.progress.left_loops[loop] = self.counter.progress.next_epoch
            self.position.epochs_asked = None
            self._close_epoch()

        self._open_epoch()
        with self.nesting.open(Level.EPOCH, end_early) as frame:
            self.hooks.on_epoch_start(run=self.run)
            yield
            self.nesting.return_to(frame)
            if self.counter.fast_forward is not None:
                self.loaders.warn_inexact(
                    "the epoch ended before the pass in which the checkpoint was saved"
                )
                self.counter.arrive()
            if not self.boundaries.halted:
                self.hooks.on_epoch_end(run=self.run, metrics=self.recorder.epoch_metrics())
                self.nesting.return_to(frame)
        self._close_epoch()
        if not self.boundaries.halted:
            self.boundaries.cross(ends_epoch=True, is_last=is_last)

    def _open_epoch(self) -> None:
        self.recorder.reset_metric_objects()
        self.counter.begin_epoch()
        self.recorder.start_epoch()
        self.position.in_epoch, self._pass_was_cut = True, False

    def _close_epoch(self) -> None:
        self.recorder.end_epoch(was_cut=self._pass_was_cut)
        self.position.in_epoch = False
        self.loaders.after_epoch()

    def _open_pass(self, current: Pass) -> None:
        self._announce(PassStarted, current)
        self.position.passes += (current,)

    def _close_pass(self) -> None:
        self.run.outputs.clear()
        self.position.ended, self.position.passes = self.position.current, self.position.passes[:-1]

    def _announce(self, kind: type[PassStarted | PassEnded], about: Pass) -> None:
        if self.counter.fast_forward is None:
            self.ranks.announce(self.position.news(kind, about))  # type: ignore[type-var]

    def _warn_of_read_ahead(self) -> None:
        self._warnings.warn(
            "read ahead",
            "the loader's length is unknown, so accumulate= fetches each group of batches ahead, "
            "which can reorder random draws. Pass length= to run.train to avoid that.",
        )

    def _warn_of_wrong_length(self, current: Pass, accumulate: int) -> None:
        if accumulate > 1:
            self._warnings.warn(
                "length",
                f"the loader gave {current.done} batches, not {current.length}, so the last "
                "groups of accumulate= were of the wrong size. Pass the true length= to run.train.",
            )
