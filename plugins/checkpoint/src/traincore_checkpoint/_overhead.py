"""What a save costs training, and how often `max_overhead` lets one be made."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass


class SaveCost:
    """One save's cost: training's wait, and the CPU time of the thread that writes.

    That thread counts because most of its work holds the GIL. Bulk copies and checksums do not.
    """

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._waited: float | None = None
        self._cpu_before_writing = self._of_other_ranks = 0.0

    def note_training_goes_on(self) -> None:
        self._waited = time.perf_counter() - self._started

    def note_writing_begins(self, early_writes_waited: float) -> None:
        """Call on the thread that writes."""
        self._waited = (self._waited or 0) + early_writes_waited
        self._cpu_before_writing = time.thread_time()

    def note_other_ranks(self, costs: Iterable[float]) -> None:
        self._of_other_ranks = max(costs, default=0)

    def seconds(self) -> float:
        """Call on the thread that writes. Ranks wait for each other, so the slowest one counts."""
        if self._waited is None:  # training is waiting for the whole of this save
            return time.perf_counter() - self._started
        own = self._waited + time.thread_time() - self._cpu_before_writing
        return max(own, self._of_other_ranks)


@dataclass
class OverheadBudget:
    """Makes a save due once training has run long enough to pay for all the earlier ones."""

    share: float
    _paid_at: float = -math.inf
    _is_saving: bool = False

    def note_started(self) -> None:
        # Time in which nothing was owed is not kept, or a pause would be followed by a burst.
        self._paid_at, self._is_saving = max(self._paid_at, time.monotonic()), True

    def note_committed(self, cost: float) -> None:
        self._paid_at, self._is_saving = self._paid_at + cost + cost / self.share, False

    def is_due(self) -> bool:
        return not self._is_saving and not self.seconds_left()

    def seconds_left(self) -> float:
        """A lower bound while a save is under way, since its cost is not known yet."""
        return max(self._paid_at - time.monotonic(), 0)
