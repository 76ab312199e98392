"""The loop's three generators: epochs, a training pass and an evaluation pass."""

import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from traincore._checkpointing.snapshots import LoopState
from traincore._compat.dataloader import without_persistence
from traincore._data.accumulation import with_group_sizes
from traincore._data.passes import LoaderPass
from traincore._data.resumer import LoaderResumer
from traincore._loop.added_loaders import AddedLoaders
from traincore._loop.boundaries import Boundaries
from traincore._loop.counter import PassCounter
from traincore._loop.feeds import PAUSE, StepCount, StepFeed
from traincore._loop.nesting import Level, Nesting, OpenLoop
from traincore._loop.pass_settings import PassSettings
from traincore._loop.requests import OUTSIDE_STOP, Requests
from traincore._loop.skips import BatchSkips
from traincore._loop.timers import Timers
from traincore._loop.total_steps import TotalSteps
from traincore._metrics.recorder import Recorder
from traincore._plugins.control import BoundHooks
from traincore._ranks.base import SingleProcess
from traincore._resume_check.check import ResumeCheck
from traincore._state.registry import StateRegistry
from traincore._types.events import PassEnded, PassStarted
from traincore._types.position import Pass, Position
from traincore._values.draft import Draft
from traincore._values.means import PhaseMetrics

T = TypeVar("T")
Loader = Iterable[T] | StepCount | StepFeed


@dataclass(kw_only=True)
class Loop:
    """Drives the position, calls the hooks and crosses the boundaries as the script iterates."""

    hooks: BoundHooks
    outputs: dict[str, Any]
    """`run.outputs`."""
    position: Position
    requests: Requests
    recorder: Recorder
    registry: StateRegistry
    loaders: LoaderResumer
    boundaries: Boundaries
    counter: PassCounter
    pass_settings: PassSettings
    resume_check: ResumeCheck
    ranks: SingleProcess
    skip_counts: Mapping[int, int]
    """How many batches to drop after a step, by step."""

    def __post_init__(self) -> None:
        self.nesting = Nesting()
        self.timers = Timers()
        self._total = TotalSteps(self.position, self.counter.progress, self.boundaries.max_steps)
        self.has_run_empty_pass = False
        """Whether a resume has run a training pass that had no batch left."""
        self._training: tuple[Pass, LoaderPass] | None = None
        self._pass_was_cut = False
        saved = self.counter.fast_forward.saved if self.counter.fast_forward else {}
        self._skips = BatchSkips(self.skip_counts, self.position.step, self.requests, self.timers)
        self.added_loaders = AddedLoaders(
            self.loaders, self.counter, self._skips, dict(saved.get("added", {}))
        )
        if self.counter.fast_forward is not None and self.ranks.size > 1:
            state, warn = self.registry.state, self.loaders.warn_inexact
            restore_ddp = partial(self.ranks.ddp.restore, state, saved.get("ddp", {}), warn)
            self.counter.fast_forward.after_roll_back.append(restore_ddp)

    def epochs(self, count: int) -> Iterator[int]:
        self._before_training(Level.EPOCH)
        progress = self.counter.progress
        progress.loops += 1
        if self.counter.skip_epochs(count, progress.loops):
            self.position.epochs_asked = count
            while progress.next_epoch < count and not self.boundaries.halted:
                with self._epoch(is_last=progress.next_epoch + 1 == count, loop=progress.loops):
                    yield self.position.epoch
            self.position.epochs_asked = None
        self.counter.end_loop()

    @contextmanager
    def epoch(self, count: int | None) -> Iterator[int | None]:
        """One turn of a loop over epochs that the user owns. Gives None after a stop."""
        self._before_training(Level.EPOCH)
        self.counter.skip_epochs(sys.maxsize, loop=None)
        if self.boundaries.halted and self.counter.fast_forward is None:
            yield None
            return
        self.position.epochs_asked = count
        with self._epoch(is_last=count is None or self.counter.progress.next_epoch + 1 >= count):
            yield self.position.epoch
        self.position.epochs_asked = None

    def train(
        self, loader: Loader[T], accumulate: int, length: int | None
    ) -> Generator[T, None, None]:
        """Makes as few calls as it can, because a step's arithmetic leaves the caches cold."""
        hooks, outputs, resume_check = self.hooks, self.outputs, self.resume_check
        position, recorder, boundaries = self.position, self.recorder, self.boundaries
        open_loops, requests, timers = self.nesting.open_loops, self.requests, self.timers
        with self._training_pass(loader, accumulate, length) as opened:
            if opened is None:
                return
            current, batches, open_loop = opened
            left_in_group, step, logged = 0, position.step, recorder.training
            for batch, group_size in batches:
                current.batch = current.done
                if left_in_group:
                    left_in_group -= 1
                    current.should_step = not left_in_group
                elif group_size == PAUSE:
                    yield batch
                    self.nesting.return_to(open_loop)
                    continue
                else:
                    left_in_group = group_size - 1
                    current.should_step, current.group_size = not left_in_group, group_size
                    step = position.step = position.step + 1
                    position.steps_begun += 1
                    if step >= resume_check.next_step:
                        resume_check.begin_step(batch, group_size)
                    if hooks.watches_batches:
                        hooks.on_step_start()
                if hooks.watches_batches:
                    hooks.on_batch_start(batch)
                yield batch
                if not open_loops or open_loops[-1] is not open_loop:
                    self.nesting.return_to(open_loop)
                if hooks.watches_batches:
                    hooks.on_batch_end(batch)
                outputs.clear()
                current.done += 1
                if left_in_group:
                    continue
                if hooks.watches_step_ends:
                    hooks.on_step_end(PhaseMetrics("train", logged.entries))
                if step >= timers.first_step or (
                    timers.has_times and time.monotonic() >= timers.first_time
                ):
                    timers.call_due(step)
                if open_loops[-1] is not open_loop:
                    self.nesting.return_to(open_loop)
                if logged.entries or logged.media:
                    recorder.end_step()
                position.finished_step = step
                if step >= resume_check.next_step:
                    resume_check.end_step(is_warned=self.loaders.has_warned)
                if requests.due or step >= boundaries.check_from_step:
                    if self._is_between_syncs():
                        continue
                    boundaries.cross(self._capture, ends_epoch=False)
                    if boundaries.halted:
                        break

    def evaluate(
        self, loader: Iterable[T], name: str, length: int | None, local: bool
    ) -> Iterator[T]:
        hooks, source = self.hooks, None
        with self.evaluation(name, length, local, lambda: source and source.leave()) as opened:
            current, open_loop = opened
            if self.counter.fast_forward is None:
                source = self.loaders.start(loader, name)
            for batch in source.batches() if source else without_persistence(loader):
                current.batch = current.done
                hooks.on_batch_start(batch)
                yield batch
                self.nesting.return_to(open_loop)
                hooks.on_batch_end(batch)
                self.outputs.clear()
                current.done += 1

    @contextmanager
    def evaluation_batch(self, batch: object) -> Iterator[None]:
        """One batch of the open evaluation, in a loop that the user owns."""
        current = self.position.current
        current.batch = current.done
        self.hooks.on_batch_start(batch)
        yield
        self.hooks.on_batch_end(batch)
        self.outputs.clear()
        current.done += 1

    @contextmanager
    def evaluation(
        self, name: str, length: int | None, local: bool, on_break: Callable[[], object]
    ) -> Iterator[tuple[Pass, OpenLoop]]:
        """Set up and end an evaluation pass around its batches."""
        self.nesting.end_loops_from(Level.EVALUATION)
        hooks, outputs, fast_forward = self.hooks, self.outputs, self.counter.fast_forward
        ranks = SingleProcess() if local else self.ranks
        ranks.exchange(f"the start of the evaluation {name!r}", None)
        undo = fast_forward.repeat_evaluation() if fast_forward else None
        outer_outputs = dict(outputs)
        outputs.clear()
        current = Pass(name, length)

        def end(*, early: bool = False) -> None:
            if early:
                on_break()
            hooks.on_evaluation_finishing()
            self._send_event(PassEnded, current)
            hooks.on_evaluation_end(self.recorder.end_evaluation(ranks))
            self._close_pass()
            outputs.update(outer_outputs)
            if undo is not None:
                undo()

        self.recorder.start_evaluation(name)
        self._open_pass(current)
        with self.nesting.open(Level.EVALUATION, partial(end, early=True)) as open_loop:
            hooks.on_evaluation_start()
            yield current, open_loop
            self.nesting.return_to(open_loop)
        end()

    def save_unsaved_steps(self) -> None:
        """Save the step that has just ended, unless its own boundary did."""
        if self.boundaries.unsaved_steps and self.boundaries.saver is not None:
            self.requests.save_on_all_ranks()
            self.boundaries.cross(self._capture, ends_epoch=False)

    def finish(self) -> list[Draft] | None:
        """The script has ended without an error.

        If it resumed and ran no training loop, return what it logged, which is not yet written.
        """
        self.nesting.end_loops_from(Level.EPOCH)
        self.boundaries.warn_of_unsaved_steps()
        self.pass_settings.warn_of_longer_pass()
        if (fast_forward := self.counter.fast_forward) is None:
            return None
        if not fast_forward.has_seen_training:
            return fast_forward.held
        fast_forward.abandon()
        return None

    def release(self) -> None:
        """Drop any open pass, so that its loader's workers end."""
        self.nesting.open_loops.clear()
        self._training, self.added_loaders.is_open = None, False
        self.loaders.release()

    def _capture(self) -> LoopState:
        """The loop's part of a checkpoint. Its keys are those of format 1."""
        self.recorder.reset_metric_objects()
        self.resume_check.note_checkpoint()
        saved: dict[str, Any] = {
            "trail": dict(vars(self.counter.progress)),
            "loaders": self.loaders.state_dict(),
            "added": self.added_loaders.state_dict(),
            "pass_settings": self.pass_settings.state_dict(),
            "stop": None if self.requests.stop == OUTSIDE_STOP else self.requests.stop,
            "names": list(self.recorder.names),
        }
        if not self.added_loaders.can_skip:
            saved["can_skip"] = False
        if wrappers := self.ranks.ddp.state_dict():
            saved["ddp"] = wrappers
        if self._training is not None:
            current, source = self._training
            ranks = self.ranks if self.boundaries.any_has_metric_objects else SingleProcess()
            saved |= {
                "done": current.done,
                "source": self.loaders.state_of(source),
                "recorder": self.recorder.state_dict(self.registry.state, ranks),
            }
        return LoopState(
            step=self.position.step,
            epoch=self.position.epoch,
            ends_epoch=self._training is None,
            metrics=dict(self.recorder.metrics),
            saved=saved,
        )

    def _is_between_syncs(self) -> bool:
        """Whether requests must wait for Accelerate to end a group of accumulated batches."""
        is_last = self.position.step == self.boundaries.max_steps
        return not is_last and self._training is not None and self._training[1].is_between_syncs()

    def _before_training(self, level: Level) -> None:
        self.nesting.end_loops_from(level)
        self.registry.before_training()
        self.loaders.before_training()
        if self.ranks.size > 1:
            self.ranks.ddp.search(self.registry.state, is_final=level is Level.TRAINING)

    @contextmanager
    def _training_pass(
        self, loader: Loader[T], accumulate: int, length: int | None
    ) -> Iterator[tuple[Pass, Iterator[tuple[T, int]], OpenLoop] | None]:
        """Set up and end a training pass around its steps. Gives None if it has none to run."""
        self._before_training(Level.TRAINING)
        epoch: AbstractContextManager[None] = nullcontext()
        # Outside epochs, a pass with no loader may be longer in a later attempt. So its last step
        # is saved as a step, and not as the end of an epoch.
        can_grow = not self.position.in_epoch and isinstance(loader, StepCount | StepFeed)
        if not self.position.in_epoch:
            if not self.counter.is_new_epoch() or self.boundaries.halted:
                self.has_run_empty_pass = True
                self.pass_settings.skip(self.counter.progress.next_epoch - 1, length)
                self.counter.end_loop()
                yield None
                return
            epoch = self._epoch_of_one_pass(saves=not can_grow)
            self.position.in_step_loop = can_grow
        with epoch:
            steps_before = self.position.steps_begun
            if (opened := self._open_training(loader, accumulate, length)) is None:
                self.has_run_empty_pass = True
                yield None
                return
            current, source = self._training = opened
            batches = self._groups(loader, current, source, accumulate)
            end_early = partial(self._end_training, current, source, early=True)
            with self.nesting.open(Level.TRAINING, end_early, self.counter.end_pass) as open_loop:
                yield current, batches, open_loop
            if can_grow:
                self.save_unsaved_steps()
            is_stop_pending = self.boundaries.stopping and not self.boundaries.halted
            if is_stop_pending and isinstance(loader, StepFeed):
                # The script may have left its loop for this stop, so the pass stays unfinished.
                self.boundaries.cross(self._capture, ends_epoch=False)
            self._pass_was_cut = self.boundaries.halted
            self.has_run_empty_pass |= self.position.steps_begun == steps_before
            if not self._pass_was_cut:
                self.pass_settings.end(current)
            self._end_training(current, source, early=False)
            self.counter.end_pass()

    def _groups(
        self, loader: object, current: Pass, source: LoaderPass, accumulate: int
    ) -> Iterator[tuple[Any, int]]:
        """The pass's batches, each with the size of its group, less any that are to be skipped."""

        def group(batches: Iterator[T]) -> Iterator[tuple[T, int]]:
            self._total.begin_pass(current, accumulate)
            expected = max((current.length or 0) - current.done, 0)
            warn = self.pass_settings.warn_of_read_ahead
            return with_group_sizes(batches, accumulate, expected, warn)

        if isinstance(loader, StepFeed):
            return loader.batches()
        if isinstance(loader, StepCount) and self.added_loaders.has_any:  # they hold the batches
            return group(source.batches())
        return self._skips.in_pass(current, source.batches(), group)

    def _open_training(
        self, loader: object, accumulate: int, length: int | None
    ) -> tuple[Pass, LoaderPass] | None:
        """Start or resume a training pass. Returns None if it has nothing to yield."""
        fast_forward = self.counter.fast_forward
        if not self.counter.begin_pass() or (fast_forward is None and self.boundaries.halted):
            return None
        self.recorder.start_training()
        current = Pass("train", length)
        if fast_forward is not None:
            self.counter.finish_fast_forward()
            self.recorder.load_state_dict(fast_forward.saved["recorder"], self.registry.state)
            if self.boundaries.halted:
                self._pass_was_cut = True
                self.recorder.end_training()
                return None
            current.done = fast_forward.saved["done"]
        self.pass_settings.begin(self.position.epoch, accumulate, length)
        if isinstance(loader, StepCount):
            source = self.loaders.start(range(current.done, loader.count), "train")
        elif isinstance(loader, StepFeed):
            source = self.loaders.start((), "train")
        elif fast_forward is None:
            source = self.loaders.start(loader, "train")
        else:
            source = self.loaders.resume(loader, fast_forward.saved["source"])
            current.done = source.fetched  # another batch size changes the count
            if source.replays:  # the loader's code has run again, and may have changed state
                fast_forward.roll_back()
        self.resume_check.begin_pass()
        self._total.begin_pass(current, accumulate)
        self._open_pass(current)
        return current, source

    def _end_training(self, current: Pass, source: LoaderPass, *, early: bool) -> None:
        if early:
            source.leave()
        self.recorder.end_step()  # what a step logged before it was left
        self._send_event(PassEnded, current)
        self.recorder.end_training()
        self._close_pass()
        self._training = None

    @contextmanager
    def _epoch_of_one_pass(self, *, saves: bool) -> Iterator[None]:
        """A pass outside `epochs` is an epoch, which may be the last."""
        with self._epoch(is_last=True, saves=saves):
            yield
        self.counter.end_loop()

    @contextmanager
    def _epoch(
        self, *, is_last: bool, loop: int | None = None, saves: bool = True
    ) -> Iterator[None]:
        def end_early() -> None:
            if loop is not None:
                self.counter.progress.left_loops[loop] = self.counter.progress.next_epoch
            self.position.epochs_asked = None
            self._close_epoch()

        self._open_epoch()
        with self.nesting.open(Level.EPOCH, end_early, self.counter.end_loop) as open_loop:
            self.hooks.on_epoch_start()
            yield
            self.nesting.return_to(open_loop)
            if self.counter.fast_forward is not None:
                self.loaders.warn_inexact(
                    "the epoch ended before the pass in which the checkpoint was saved"
                )
                self.counter.finish_fast_forward()
            if not self.boundaries.halted:
                self.hooks.on_epoch_end(self.recorder.epoch_metrics())
                self.nesting.return_to(open_loop)
        self._close_epoch()
        if not self.boundaries.halted:
            self.requests.no_save |= not saves
            self.boundaries.cross(self._capture, ends_epoch=True, is_last=is_last)

    def _open_epoch(self) -> None:
        self.recorder.reset_metric_objects()
        self.counter.begin_epoch()
        self.recorder.start_epoch()
        self.position.in_epoch, self._pass_was_cut = True, False

    def _close_epoch(self) -> None:
        self.recorder.end_epoch(was_cut=self._pass_was_cut)
        self._total.end_epoch()
        self.position.in_epoch = self.position.in_step_loop = False
        self.loaders.after_epoch()

    def _open_pass(self, current: Pass) -> None:
        self._send_event(PassStarted, current)
        self.position.passes += (current,)

    def _close_pass(self) -> None:
        self.outputs.clear()
        self.position.ended, self.position.passes = self.position.current, self.position.passes[:-1]

    def _send_event(self, kind: type[PassStarted | PassEnded], about: Pass) -> None:
        if self.counter.fast_forward is None:
            self.ranks.send_event(self.position.event(kind, about))  # type: ignore[type-var]
