"""When a save is due: by steps, by epochs, by the clock, by its cost, or for a good score."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from traincore import best_first
from traincore_checkpoint._overhead import OverheadBudget
from traincore_checkpoint._retention import RetentionPolicy


@dataclass
class SaveSchedule:
    """Applies the `every_` options, and remembers the scores that a new one has to beat."""

    policy: RetentionPolicy
    every_steps: int | None
    every_epochs: int | None
    every_seconds: float | None
    budget: OverheadBudget | None = None
    best_scores: dict[int, float] = field(default_factory=dict)
    """The monitored score of the best `keep_best` checkpoints, by step, best first."""
    due_at: float = math.inf

    def __post_init__(self) -> None:
        self._restart_clock()

    def is_due_after_step(self, step: int) -> bool:
        return self.next_due_step(step - 1) == step

    def next_due_step(self, step: int) -> int | None:
        """The first step after this one at which an option that counts steps asks for a save."""
        periods = filter(None, (self.every_steps, self.policy.keep_every_steps))
        return min(((step // period + 1) * period for period in periods), default=None)

    def is_due_after_epoch(self, epoch: int) -> bool:
        return self.every_epochs is not None and (epoch + 1) % self.every_epochs == 0

    def is_due_by_clock(self) -> bool:
        return time.monotonic() >= self.due_at or (self.budget is not None and self.budget.is_due())

    def seconds_left(self) -> float:
        by_cost = math.inf if self.budget is None else self.budget.seconds_left()
        return min(max(self.due_at - time.monotonic(), 0), by_cost)

    def is_among_best(self, step: int, scores: Mapping[str, float]) -> bool:
        return self.policy.monitor in scores and step in self._best_with(step, scores)

    def note_saved(self, step: int, scores: Mapping[str, float]) -> None:
        self._restart_clock()
        if self.policy.monitor in scores:
            self.best_scores = self._best_with(step, scores)

    def _best_with(self, step: int, scores: Mapping[str, float]) -> dict[int, float]:
        by_step = {**self.best_scores, step: scores[self.policy.monitor or ""]}
        best_steps = best_first(by_step, self.policy.mode)[: self.policy.keep_best]
        return {each: by_step[each] for each in best_steps}

    def _restart_clock(self) -> None:
        self.due_at = time.monotonic() + (self.every_seconds or math.inf)
