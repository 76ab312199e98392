"""Watching a few steps at the start and after each save, to learn what a save has to hold.

The other steps pay nothing: every hook is removed when a watch ends.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from traincore._types.position import Position
from traincore._unsaved import gradients
from traincore._unsaved.gradient_watch import GradientWatch
from traincore._unsaved.left_out import UnsavedState
from traincore._utils.messages import describe, warn

_STEPS_OF_GRADIENTS = 4
_STEPS_TO_FIRST_UPDATE = 20
_STEPS_OF_OPTIMIZERS = 130  # enough for two updates that each accumulate 64 steps by hand


class StepWatch:
    """Runs the watches of gradients and of optimizers, and asks them at each save."""

    def __init__(self, state: Mapping[str, Any], position: Position) -> None:
        self._state = state
        self._position = position
        self._gradients = GradientWatch(state)
        self._unsaved: UnsavedState | None = UnsavedState(state, position)
        self._call_at: Callable[[Callable[[], object], int], None] = lambda *_: None
        self._steps_left = 0
        self._listens_until = 0

    def start(self, call_at: Callable[[Callable[[], object], int], None]) -> None:
        """`call_at(function, step)` must call the function at the end of that step, or the next."""
        self._call_at = call_at
        call_at(self._after_first_step, 0)
        self._watch(_STEPS_OF_OPTIMIZERS)

    def at_save(self, contents: Mapping[str, Any], *, ends_epoch: bool) -> gradients.Gradients:
        """Warn of unsaved state, and return the gradients to store."""
        with self._never_failing():
            if self._unsaved is not None:
                self._unsaved.check(contents, ends_epoch=ends_epoch)
        pending = gradients.capture(self._state, self._gradients, self._position.step)
        self._watch(_STEPS_OF_GRADIENTS)
        return pending

    def close(self) -> None:
        self._gradients.pause()
        if self._unsaved is not None:
            self._unsaved.pause()

    def _watch(self, steps_of_optimizers: int) -> None:
        if not self._steps_left:
            self._call_at(self._after_step, 0)
        self._steps_left = _STEPS_OF_GRADIENTS
        last_step = self._position.step + steps_of_optimizers
        if self._unsaved is not None and last_step > self._listens_until:
            self._listens_until = last_step
            self._unsaved.listen()
            self._call_at(self._stop_listening, last_step)

    def _after_first_step(self) -> None:
        with self._never_failing():
            if self._unsaved is not None:
                self._unsaved.after_first_step()

    def _after_step(self) -> None:
        is_any_held = self._gradients.end_step(self._position.step)
        # A `GradScaler` skips the first updates, while it looks for its scale.
        if self._gradients.has_seen_update() or self._position.steps_begun > _STEPS_TO_FIRST_UPDATE:
            self._steps_left -= 1
        if not is_any_held:
            self._steps_left = 0
        if self._steps_left:
            self._call_at(self._after_step, 0)
        else:
            self._gradients.pause()

    def _stop_listening(self) -> None:
        if self._unsaved is not None and self._position.step >= self._listens_until:
            self._unsaved.pause()

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        """The search for unsaved state looks into objects that the run was never given."""
        try:
            yield
        except Exception as error:
            assert self._unsaved is not None
            self._unsaved.pause()
            self._unsaved = None
            warn(f"this run cannot be checked for unsaved state ({describe(error)}).")
