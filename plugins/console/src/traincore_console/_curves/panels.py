"""What there is to draw, whatever draws it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


class Points(NamedTuple):
    """Two arrays of one length."""

    x: Array
    y: Array

    def where(self, chosen: Array) -> "Points":
        return Points(self.x[chosen], self.y[chosen])


@dataclass
class Curve:
    """One metric of one run, or of one group."""

    line: Points
    """Finite values only."""
    non_finite: Array
    """The x of NaN and the infinities."""
    raw: Points | None = None
    """For a run, the values before smoothing, if `line` is smoothed."""
    deviation: Array | None = None
    """For a group, the standard deviation at each point. It is NaN where one run is left."""
    is_partial: Array | None = None
    """For a group, whether each point is the mean of only some of its runs."""


@dataclass
class Panel:
    """One metric's curves, by label."""

    name: str
    smoothing: float
    """0 if they are not smoothed."""
    curves: dict[str, Curve] = field(default_factory=dict)


class Picture(NamedTuple):
    """All the panels, and what they share."""

    panels: list[Panel]
    labels: list[str]
    x_label: str
    log_y: bool
    group_sizes: list[int]
    """Empty unless the labels are those of groups."""

    @property
    def band_text(self) -> str:
        low, high = min(self.group_sizes), max(self.group_sizes)
        count = f"{low} to {high}" if low < high else f"{high}"
        return f"mean ± standard deviation of {count} run{'s' * (high > 1)}"
