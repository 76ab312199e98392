"""Functions that wait for a step or a time, so that the steps before it need not call them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class Timer(NamedTuple):
    function: Callable[[], object]
    step: float
    time: float
    """By `time.monotonic`."""


@dataclass(slots=True)
class Timers:
    first_step: float = math.inf
    first_time: float = math.inf
    """Until this time or that step, no timer is due."""
    _waiting: list[Timer] = field(default_factory=list)

    def add(self, timer: Timer) -> None:
        self._waiting.append(timer)
        self.first_step = min(self.first_step, timer.step)
        self.first_time = min(self.first_time, timer.time)

    def call_due(self, step: int) -> None:
        """A timer that one of them adds waits for a later step."""
        now, timers, due = time.monotonic(), self._waiting, []
        self.first_step, self.first_time, self._waiting = math.inf, math.inf, []
        for timer in timers:
            if step >= timer.step or now >= timer.time:
                due.append(timer)
            else:
                self.add(timer)
        for timer in due:
            timer.function()
