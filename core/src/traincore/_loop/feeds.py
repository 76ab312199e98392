"""What stands in for the loader in a training pass that has none."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from traincore._types.position import Pass

PAUSE = 0
"""A group size that makes `Loop.train` yield between two steps."""


@dataclass(frozen=True)
class StepCount:
    """The loader of `run.steps`, whose batches are the steps' indices."""

    count: int


@dataclass
class StepFeed:
    """The loader of a loop that the user owns, which supplies one batch for each `train_step`."""

    batch: object = None
    is_over: bool = False
    open_pass: Pass | None = None

    def batches(self) -> Iterator[tuple[Any, int]]:
        """Each batch with its group's size, and a pause before each."""
        yield None, PAUSE
        while not self.is_over:
            batch, self.batch = self.batch, None
            yield batch, 1
            yield None, PAUSE
