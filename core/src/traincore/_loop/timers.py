"""Functions that wait for a step or a time, so that the steps before it need not call them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class Timer(NamedTuple):
    """A function to call at a step or a time, whichever comes first."""

    function: Callable[[], object]
    step: float
    time: float
    """By `time.monotonic`."""


@dataclass(slots=True)
class Timers:
    """The timers that are waiting."""

    first_step: float = math.inf
    first_time: float = math.inf
    """Until this time or that step, no timer is due."""
    has_times: bool = False
    """Whether `first_time` is finite. If not, a step need not read the clock."""
    _waiting: list[Timer] = field(default_factory=list)

    def add(self, function: Callable[[], object], step: float, time: float = math.inf) -> None:
        self._waiting.append(Timer(function, step, time))
        self.first_step = min(self.first_step, step)
        self.first_time = min(self.first_time, time)
        self.has_times = self.first_time < math.inf

    def clear(self) -> None:
        self.first_step, self.first_time, self._waiting = math.inf, math.inf, []
        self.has_times = False

    def call_due(self, step: int) -> None:
        """Call the timers that are due. One that is added meanwhile waits for a later step."""
        now, timers, due = time.monotonic(), self._waiting, []
        self.clear()
        for timer in timers:
            if step >= timer.step or now >= timer.time:
                due.append(timer)
            else:
                self.add(*timer)
        for timer in due:
            timer.function()
