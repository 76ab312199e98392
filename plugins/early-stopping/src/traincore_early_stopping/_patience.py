"""Counting the evaluations since the monitored metric last improved."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from traincore import BestValue


class PatienceCounter:
    """The best score, its step, and the number of misses: later scores that did not beat it."""

    def __init__(self, mode: Literal["min", "max"], min_delta: float) -> None:
        self._sign = 1 if mode == "min" else -1
        # Starting from the worst infinity means that a diverged score is never the best.
        self.best = BestValue(mode, min_delta, self._sign * math.inf)
        self.best_step: int | None = None
        self.misses = 0
        self._latest: tuple[int, int] | None = None  # the epoch and step of the latest score

    def add(self, score: float, epoch: int, step: int) -> bool:
        """Count a score, and return whether it was a miss. The same weights can miss only once."""
        is_new, self._latest = self._latest != (epoch, step), (epoch, step)
        if self.best.update(score):
            self.best_step, self.misses = step, 0
            return False
        self.misses += is_new
        return is_new

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._sign * self.best.value,  # format 1 stores it so that lower is better
            "best_step": self.best_step,
            "misses": self.misses,
            "latest": self._latest,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best.value = self._sign * state["best"]
        self.best_step, self.misses = state["best_step"], state["misses"]
        self._latest = state["latest"]
