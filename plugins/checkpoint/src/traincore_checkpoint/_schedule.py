"""When a save is due, and which scores belong to the weights being saved."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from traincore_checkpoint._retention import Policy


@dataclass
class Schedule:
    policy: Policy
    every_steps: int | None
    every_epochs: int | None
    every_seconds: float | None
    best: dict[int, float] = field(default_factory=dict)
    """The badness of the best checkpoints, by step."""
    due_at: float = math.inf

    def __post_init__(self) -> None:
        self._restart_clock()

    def is_due_after_step(self, step: int) -> bool:
        return self.next_due(step - 1) == step

    def next_due(self, step: int) -> int | None:
        """The first later step at which a save is due, whatever the clock says."""
        periods = filter(None, (self.every_steps, self.policy.keep_every_steps))
        return min(((step // period + 1) * period for period in periods), default=None)

    def is_due_after_epoch(self, epoch: int) -> bool:
        return self.every_epochs is not None and (epoch + 1) % self.every_epochs == 0

    def is_due_by_clock(self) -> bool:
        return not self.seconds_left()

    def seconds_left(self) -> float:
        return max(self.due_at - time.monotonic(), 0)

    def enters_best(self, step: int, scores: Mapping[str, float]) -> bool:
        badness = self.policy.badness(scores)
        if badness is None:
            return False
        as_good = sum(other <= badness for at, other in self.best.items() if at != step)
        return as_good < self.policy.keep_best

    def note_saved(self, step: int, scores: Mapping[str, float]) -> None:
        self._restart_clock()
        self.best.pop(step, None)
        if (badness := self.policy.badness(scores)) is not None:
            ranked = sorted([*self.best.items(), (step, badness)], key=lambda item: item[1])
            self.best = dict(ranked[: self.policy.keep_best])

    def _restart_clock(self) -> None:
        self.due_at = time.monotonic() + (self.every_seconds or math.inf)


@dataclass
class Scores:
    """The metrics measured since the weights last changed."""

    step: int = 0
    values: dict[str, float] = field(default_factory=dict)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self.step, self.values = step, {**self.at(step), **metrics}

    def at(self, step: int) -> dict[str, float]:
        return self.values if step == self.step else {}

    def forget(self) -> None:
        self.values = {}
