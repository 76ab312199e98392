"""The count of evaluations since the best one."""

import math
from dataclasses import dataclass


@dataclass
class Tally:
    """Lower is better here."""

    best: float = math.inf
    best_step: int | None = None
    misses: int = 0
    latest: tuple[int, int] | None = None
    """The epoch and step of the latest score."""

    def add(self, score: float, margin: float, epoch: int, step: int) -> bool:
        """Returns whether it was a miss. Weights that are scored twice can miss only once."""
        is_new, self.latest = self.latest != (epoch, step), (epoch, step)
        if score < self.best - margin:  # never true of NaN
            self.best, self.best_step, self.misses = score, step, 0
            return False
        self.misses += is_new
        return is_new
