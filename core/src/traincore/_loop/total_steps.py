"""Estimating the step at which the run will end."""

import math

from traincore._loop.counter import LoopProgress
from traincore._types.position import Pass, Position


class TotalSteps:
    """Keeps `Position.total_steps` up to date, at the start of each training pass."""

    def __init__(self, position: Position, progress: LoopProgress, max_steps: int | None) -> None:
        self._position = position
        self._progress = progress
        self._max_steps = position.total_steps = max_steps
        self._steps_in_last_epoch = self._passes_in_last_epoch = 0

    def begin_pass(self, current: Pass, accumulate: int) -> None:
        position, end_of_pass, whole_pass = self._position, None, 0
        if current.length is not None:
            whole_pass = math.ceil(current.length / accumulate)
            steps_left = math.ceil(max(current.length - current.done, 0) / accumulate)
            end_of_pass = position.step + steps_left
        ends = self._end_of_loop(end_of_pass, whole_pass), self._max_steps
        position.total_steps = min((end for end in ends if end is not None), default=None)

    def end_epoch(self) -> None:
        self._steps_in_last_epoch = self._position.step - self._progress.epoch_step
        self._passes_in_last_epoch = self._progress.passes

    def _end_of_loop(self, end_of_pass: int | None, whole_pass: int) -> int | None:
        position, start = self._position, self._progress.epoch_step
        if position.in_step_loop:
            return end_of_pass
        if position.epochs_asked is None:  # the script may start any number of passes
            return None
        epochs, per_epoch = position.epochs_asked - position.epoch, self._steps_in_last_epoch
        if end_of_pass is not None and self._passes_in_last_epoch <= 1:
            # This epoch is shorter than the later ones if it has skipped batches.
            return end_of_pass + max(end_of_pass - start, whole_pass) * (epochs - 1)
        return start + per_epoch * epochs if per_epoch else None
