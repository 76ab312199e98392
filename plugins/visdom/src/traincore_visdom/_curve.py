"""A curve of bounded size, however many points it is given.

Up to `MOST_POINTS`, it keeps them all. Past that, it cuts the step axis into equal spans and keeps
the lowest and the highest point of each, and one gap if there is any. So a spike of one step
survives, and what is kept depends on the points alone, not on when they were drawn.
"""

import math
from array import array

import numpy as np
from numpy.typing import NDArray

MOST_POINTS = 2000
_AFTER_THINNING = 1500  # the room that this leaves makes thinning rare


class Curve:
    def __init__(self) -> None:
        self._steps = array("q")
        self._values = array("d")
        self._span = 1

    def add(self, step: int, value: float) -> None:
        self._steps.append(step)
        self._values.append(value if math.isfinite(value) else math.nan)
        if len(self._steps) > MOST_POINTS:
            self._thin()

    def points(self) -> tuple[list[int], list[float | None]]:
        """The steps and the values. None stands for NaN or an infinity, and is drawn as a gap."""
        return self._steps.tolist(), [None if math.isnan(v) else v for v in self._values]

    def _thin(self) -> None:
        steps, values = np.asarray(self._steps), np.asarray(self._values)
        while (kept := _extremes(steps // self._span, values)).sum() > _AFTER_THINNING:
            self._span *= 2
        self._steps = array("q", steps[kept].tobytes())
        self._values = array("d", values[kept].tobytes())


class SmoothedCurve(Curve):
    """An exponential moving average, taken before thinning and not biased towards zero."""

    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self._smoothing = smoothing
        self._mean = self._weight = 0.0

    def add(self, step: int, value: float) -> None:
        if math.isfinite(value):
            self._weight = self._weight * self._smoothing + 1
            share = 1 / self._weight
            value = self._mean = self._mean * (1 - share) + value * share
        super().add(step, value)


def _extremes(spans: NDArray[np.int64], values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Mark the curve's two ends, and each span's lowest value, highest value and last NaN."""
    # NaN sorts last, both ways.
    rising, falling = np.lexsort((values, spans)), np.lexsort((-values, spans))
    firsts = np.flatnonzero(np.diff(spans[rising], prepend=-1))
    lasts = rising[firsts - 1]
    kept = np.zeros(len(values), dtype=np.bool_)
    for indices in ([0, -1], rising[firsts], falling[firsts], lasts[np.isnan(values[lasts])]):
        kept[indices] = True
    return kept
