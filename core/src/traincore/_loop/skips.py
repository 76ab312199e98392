"""Dropping the batches that `traincore rewind --skip-batches` asked to drop.

A skip belongs to a step, and not to an attempt: whenever the run goes on from that step, it drops
them. No checkpoint is saved between the first dropped batch and the end of the next step, so none
has to know how far a skip has come.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from traincore._loop.requests import Requests
from traincore._loop.timers import Timers
from traincore._types.position import Pass
from traincore._utils.messages import warn

T = TypeVar("T")


class BatchSkips:
    """Knows when a skip is due, and how many batches each loader has yet to drop."""

    def __init__(
        self, counts: Mapping[int, int], step: int, requests: Requests, timers: Timers
    ) -> None:
        """`counts` is by step, and `step` is the one that the attempt goes on from."""
        self.due = 0
        """How many batches each loader drops before the next step. Nearly always 0."""
        self._counts = {at: count for at, count in counts.items() if at >= step}
        self._requests = requests
        self._dropped: Counter[str | None] = Counter()
        for at in sorted({*self._counts, *(at + 1 for at in self._counts)}):
            if at == step:
                self._after_step(at)
            else:
                timers.add(partial(self._after_step, at), at)

    def drop(self, batches: Iterator[Any], loader: str | None = None) -> int:
        """Drop what is due, or the rest of the pass if that is less. Returns how many."""
        count = sum(1 for _ in islice(batches, self.due - self._dropped[loader]))
        if count:
            self._dropped[loader] += count
            self._requests.saves_paused = True
        return count

    def dropped(self, loader: str) -> int:
        """How many batches a loader has dropped since the last step."""
        return self._dropped[loader]

    def in_pass(
        self,
        current: Pass,
        batches: Iterator[T],
        group: Callable[[Iterator[T]], Iterator[tuple[T, int]]],
    ) -> Iterator[tuple[T, int]]:
        """`group(batches)`, without the dropped batches. The groups are made anew after a skip."""
        return self._skipping(current, batches, group) if self._counts else group(batches)

    def _skipping(
        self,
        current: Pass,
        batches: Iterator[T],
        group: Callable[[Iterator[T]], Iterator[tuple[T, int]]],
    ) -> Iterator[tuple[T, int]]:
        while True:
            current.done += self.drop(batches)
            for item in group(batches):
                yield item
                if self.due > self._dropped[None]:
                    break
            else:
                return

    def _after_step(self, step: int) -> None:
        if self._counts.pop(step - 1, 0) and not self._dropped:
            warn(
                f"no batch was skipped after step {step - 1}, because step {step} took none from "
                "run.train or from a loader of run.add_loader."
            )
        self.due, self._dropped = self._counts.get(step, 0), Counter()
        self._requests.saves_paused = False
