"""Warnings about how a training pass is set up: its length, and its gradient accumulation."""

from collections.abc import Mapping
from typing import Any

from traincore._checkpointing.resume_point import ResumePoint
from traincore._types.position import Pass
from traincore._utils.messages import WarnOnce, warn


class PassSettings:
    """Remembers the latest pass's `accumulate` and length, and compares them after a resume."""

    def __init__(self, resumed: ResumePoint | None) -> None:
        saved: Mapping[str, Any] = resumed.snapshot.internal["loop"] if resumed else {}
        self._latest: Mapping[str, Any] = saved.get("pass_settings", {})
        # A script may change `accumulate` from one epoch to the next, so at an epoch's end another
        # value shows a changed script only if the earlier one had finished.
        self._compares = resumed is not None and (
            not resumed.snapshot.ends_epoch or resumed.was_completed
        )
        self._longer: tuple[int, int] | None = None
        self._warnings = WarnOnce()

    def state_dict(self) -> Mapping[str, Any]:
        return self._latest

    def begin(self, epoch: int, accumulate: int, length: int | None) -> None:
        before = self._latest.get("accumulate", accumulate)
        if self._compares and before != accumulate:
            warn(
                f"accumulate is {accumulate}, but the checkpoint was trained with {before}. The "
                "new value is in force, so steps are of another size from here on."
            )
        self._compares, self._longer = False, None
        self._latest = {"epoch": epoch, "accumulate": accumulate, "length": length}

    def skip(self, epoch: int, length: int | None) -> None:
        """A resume has skipped a finished pass outside `epochs`."""
        before = self._latest.get("length")
        if epoch == self._latest.get("epoch") and before and length and length > before:
            self._longer = before, length

    def end(self, finished: Pass) -> None:
        """A pass has run to its loader's end."""
        is_wrong = finished.done and finished.length and finished.done != finished.length
        if is_wrong and self._latest["accumulate"] > 1:
            self._warnings.warn(
                "length",
                f"the loader gave {finished.done} batches, not {finished.length}, so the last "
                "groups of accumulate= were of the wrong size. Pass the true length= to run.train.",
            )

    def warn_of_read_ahead(self) -> None:
        self._warnings.warn(
            "read ahead",
            "the loader's length is unknown, so accumulate= fetches each group of batches ahead, "
            "which can reorder random draws. Pass length= to run.train to avoid that.",
        )

    def warn_of_longer_pass(self) -> None:
        """Call at the run's end. It warns if the last pass grew, and no other pass followed."""
        if self._longer is not None:
            warn(
                f"the last pass had {self._longer[0]} batches and now has {self._longer[1]}, but "
                "it had finished, so nothing was trained. To go on, add another pass after it. In "
                "a new run, use run.steps(n), which trains on when n grows."
            )
