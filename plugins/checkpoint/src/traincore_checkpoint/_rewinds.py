"""Which checkpoints a run's rewinds have superseded."""

from collections.abc import Iterable, Mapping
from typing import Any

Rewinds = Mapping[int, int]
"""The step that each rewind went back to, by the rewind's number."""


def rewinds_in(entries: Iterable[Mapping[str, Any]]) -> dict[int, int]:
    """From the list `rewinds` in `run.json`."""
    return {int(each["number"]): int(each["step"]) for each in entries}


def last_rewind_below(step: int, rewinds: Rewinds) -> int:
    """The number of the last rewind to before this step, or 0.

    A checkpoint of this step counts only if it was saved after that rewind.
    """
    return max((number for number, to_step in rewinds.items() if to_step < step), default=0)
