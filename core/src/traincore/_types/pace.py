"""How fast a run goes, measured from another thread so that a step pays nothing for it."""

import time
from dataclasses import replace

from traincore._types.events import Progress
from traincore._types.position import Position


class PaceWatch:
    """Looks at the position about once a second, which is as precise as its times are."""

    def __init__(self, position: Position) -> None:
        self.position = position
        self.step = 0
        """The latest step that this attempt was seen to finish."""
        self.step_time: float | None = None
        self.batch_time: float | None = None
        """When a batch of training or evaluation was last seen to end."""
        self.longest_pause = 0.0
        """The most seconds between two such times."""
        self._first: tuple[int, float] | None = None
        self._place = self._current_place()

    @property
    def steps_per_second(self) -> float | None:
        """The mean, evaluations and saves included. The first step is left out: it may compile."""
        if self._first is None or self.step_time is None or self.step_time <= self._first[1]:
            return None
        return (self.step - self._first[0]) / (self.step_time - self._first[1])

    def look(self) -> Progress | None:
        """Read the position. Returns an event if the innermost pass has moved on."""
        position, now = self.position, time.time()
        if (step := position.finished_step) > self.step:
            self.step, self.step_time = step, now
            self._first = self._first or (step, now)
        if (place := self._current_place()) == self._place:
            return None
        self.longest_pause = max(self.longest_pause, now - (self.batch_time or now))
        self._place, self.batch_time = place, now
        passes = position.passes
        if not passes or not passes[-1].done:
            return None
        event = position.event(Progress, passes[-1])
        return replace(event, steps_per_second=self.steps_per_second)

    def _current_place(self) -> tuple[int, str, int]:
        current = self.position.current
        return self.position.finished_step, current.phase, current.done
