"""Passes and steps of a loop that the user owns: `run.train_pass` and `run.train_step`.

They drive `Loop.train` one step at a time, so the code of a step is written once. That code is a
generator, and not a pair of begin and end methods, because each call costs every step of a
`run.train` loop some microseconds.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from traincore._loop.feeds import StepFeed
from traincore._loop.loop import Loop
from traincore._types.errors import ConfigError
from traincore._utils.messages import WarnOnce
from traincore._values.draft import Draft


class LoopStopped(BaseException):
    """Ends a user's loop that goes on after a stop. Its `Run` swallows it on exit."""


class UserLoop:
    """Opens and ends the pass around `train_step`s, also when the script does not mark it.

    An unmarked pass outside any epoch ends only with the run, after the code that follows the
    loop. Its last step is saved then, with the generators and modules' modes that the step left,
    and before the records of that code.
    """

    def __init__(self, loop: Loop) -> None:
        self.stopped = LoopStopped()
        self._loop = loop
        self._feed: StepFeed | None = None
        self._steps: Generator[Any, None, None] | None = None
        self._is_in_step = self._has_failed_step = self._is_unmarked = False
        self._records_at_step_end: int | None = None
        self._warnings = WarnOnce()
        # Only for an unmarked pass outside any epoch:
        self._is_open_ended = self._watches_gap = False
        self._held: list[Draft] = []
        self._write = loop.recorder.write
        self._generators: dict[str, Any] = {}
        self._modes: list[tuple[nn.Module, bool]] = []
        if (saved := self._saved_step_loop()) is not None:
            loop.requests.stop = saved["stop"]
            if saved["draws"]:  # the code before the first step is then not a repeat
                assert loop.counter.fast_forward is not None
                loop.counter.fast_forward.restore_generators_now()

    @contextmanager
    def training_pass(self, length: int | None) -> Iterator[None]:
        self.end_unmarked_pass()
        self._open(length)
        steps = self._steps
        try:
            yield
        except BaseException:
            if steps is not None:
                steps.close()
            raise
        else:
            self._end()
        finally:
            self._feed = self._steps = None

    @contextmanager
    def step(self, batch: object) -> Iterator[None]:
        loop = self._loop
        if self._is_in_step or (loop.position.passes and not self._owns_pass()):
            raise ConfigError(
                "run.train_step cannot stand inside another step, an evaluation, or a loop over "
                "run.train or run.steps, whose every batch is a step already."
            )
        if self._has_failed_step:  # the script caught its error, as a loop's body might
            self._end_step()
        if not self._owns_pass() and (self._feed is None or self._is_unmarked):
            self._open_unmarked()
        if loop.boundaries.halted:
            raise self.stopped
        if self._feed is None or self._steps is None:
            raise ConfigError(
                "This pass was finished before the resume, so it takes no more steps. "
                "Let run.step decide when the loop ends, as in `while run.step < n:`."
            )
        self._end_gap()
        self._feed.batch = batch
        next(self._steps)
        self._is_in_step = self._has_failed_step = True
        try:
            yield
        finally:
            self._is_in_step = False
        self._end_step()

    def before_draw(self) -> None:
        """An added loader is drawn from, which in a resumed step loop belongs to the next step."""
        if self._saved_step_loop() is not None and not self._loop.position.passes:
            self._open_unmarked()
        self._note_draws()

    def end_unmarked_pass(self) -> None:
        """Another training loop starts, so the script's own step loop is over."""
        loop, fast_forward = self._loop, self._loop.counter.fast_forward
        if fast_forward is not None and not loop.position.in_epoch:
            step_loops = fast_forward.saved["trail"].get("step_loops", {})
            if loop.counter.progress.next_epoch in step_loops:  # it had no step left
                self._open_unmarked()
        if self._is_unmarked and not self._is_in_step:
            self._end()

    def finish(self, *, is_same_command: bool) -> None:
        """The script has ended without an error.

        A finished step loop makes no call into the run, so the command line is what distinguishes
        it from a script that only evaluates.
        """
        loop, saved = self._loop, self._saved_step_loop()
        if saved is not None and is_same_command:
            assert loop.counter.fast_forward is not None
            after_the_loop = loop.counter.fast_forward.held[saved["records_before"] :]
            self._open_unmarked()
            for draft in after_the_loop:
                loop.recorder.write(draft)
        if self._is_unmarked:
            self._end()

    def flush(self) -> None:
        """Write the records that were held back since the last step."""
        if self._loop.recorder.write == self._held.append:
            self._loop.recorder.write = self._write
            for draft in self._held:
                self._write(draft)
            self._held.clear()

    def release(self) -> None:
        """Let go of the script's modules, its last batch and its frames."""
        self._modes, self._feed, self.stopped.__traceback__ = [], None, None

    def _owns_pass(self) -> bool:
        passes, feed = self._loop.position.passes, self._feed
        return bool(passes) and feed is not None and feed.open_pass is passes[-1]

    def _open(self, length: int | None) -> None:
        self._feed, self._is_unmarked, self._is_open_ended = StepFeed(), False, False
        self._records_at_step_end = None
        self._loop.counter.progress.has_user_steps = True
        self._steps = self._loop.train(self._feed, 1, length)
        self._advance()
        if self._steps is not None:
            self._feed.open_pass = self._loop.position.passes[-1]

    def _open_unmarked(self) -> None:
        loop, saved = self._loop, self._saved_step_loop()
        progress, is_open_ended = loop.counter.progress, not loop.position.in_epoch
        drawn = loop.registry.capture_generators() if saved and saved["draws"] else {}
        if is_open_ended:
            facts = saved or {"draws": False, "records_before": loop.recorder.records_made}
            kept = {key: facts[key] for key in ("draws", "records_before")}
            progress.step_loops[progress.next_epoch] = kept
        self._open(None)
        loop.registry.restore_generators(drawn)
        self._is_unmarked, self._is_open_ended = True, is_open_ended

    def _advance(self) -> None:
        assert self._steps is not None
        try:
            next(self._steps)
        except StopIteration:
            self._steps = None

    def _end_step(self) -> None:
        loop, self._has_failed_step = self._loop, False
        self._advance()
        self._records_at_step_end = loop.recorder.records_made
        if self._steps is None or not self._is_unmarked:
            return
        loop.recorder.pause_training(in_epoch=not self._is_open_ended)
        if self._is_open_ended and loop.boundaries.saver is not None:
            self._write, loop.recorder.write = loop.recorder.write, self._held.append
            is_first, self._generators = not self._generators, loop.registry.capture_generators()
            self._watches_gap = is_first or not loop.boundaries.unsaved_steps
            if self._watches_gap:
                self._modes = self._current_modes()

    def _end_gap(self) -> None:
        """The code between two steps has run."""
        loop = self._loop
        has_logged = self._records_at_step_end not in (None, loop.recorder.records_made)
        if has_logged and loop.boundaries.saver and not loop.boundaries.unsaved_steps:
            self._warnings.warn(
                "between steps",
                f"the script evaluated or logged after step {loop.position.step} was saved, and "
                "before the next step. A resume from that checkpoint would skip this code. Move "
                "it inside `with run.train_step():`.",
            )
        if not has_logged:
            self._note_draws()
        self._watches_gap = False
        self.flush()
        loop.recorder.resume_training()

    def _note_draws(self) -> None:
        """Note whether the script draws random numbers between steps, as for its next batch."""
        if self._watches_gap:
            self._watches_gap = False
            draws = self._loop.registry.capture_generators() != self._generators
            self._loop.counter.progress.step_loops[self._loop.position.epoch]["draws"] = draws

    def _end(self) -> None:
        if self._steps is not None and self._feed is not None and self._feed.open_pass:
            self._loop.nesting.end_left_loops()
            if self._has_failed_step or self._feed.open_pass not in self._loop.position.passes:
                self._steps.close()  # as if left with `break`
            else:
                if self._is_open_ended and self._generators:
                    self._save_last_step()
                self.flush()
                self._feed.is_over = True
                self._advance()
        self.flush()
        self._feed = self._steps = None
        self._is_unmarked = self._has_failed_step = False
        self._generators = {}

    def _save_last_step(self) -> None:
        registry = self._loop.registry
        now = registry.capture_generators(), self._current_modes()
        self._restore(self._generators, self._modes)
        try:
            self._loop.save_unsaved_steps()
        finally:
            self._restore(*now)

    def _restore(self, generators: dict[str, Any], modes: list[tuple[nn.Module, bool]]) -> None:
        self._loop.registry.restore_generators(generators)
        for module, is_training in modes:
            module.training = is_training

    def _current_modes(self) -> list[tuple[nn.Module, bool]]:
        roots = (each for each in self._loop.registry.state.values() if isinstance(each, nn.Module))
        return [(module, module.training) for root in roots for module in root.modules()]

    def _saved_step_loop(self) -> dict[str, Any] | None:
        """What is known of the unmarked pass outside epochs that a resume is about to take up."""
        counter, fast_forward = self._loop.counter, self._loop.counter.fast_forward
        if fast_forward is None or fast_forward.snapshot.epoch != counter.progress.next_epoch:
            return None
        facts = fast_forward.saved["trail"].get("step_loops", {}).get(counter.progress.next_epoch)
        return None if facts is None else {**facts, "stop": fast_forward.stop}
