"""A curve of bounded size, however many points it is given.

Up to `MAX_POINTS`, it keeps them all. Past that, it cuts the step axis into equal buckets and keeps
the lowest and the highest point of each, and one NaN if it has any. So a spike of one step stays
visible, and what is kept depends on the points alone, not on when they were drawn.
"""

import math
from array import array

import numpy as np
from numpy.typing import NDArray

from traincore import MovingAverage

MAX_POINTS = 2000
_POINTS_AFTER_THINNING = 1500  # well below the maximum, so that thinning is rare


class Curve:
    """The points of one trace, thinned to at most `MAX_POINTS`."""

    def __init__(self) -> None:
        self._steps = array("q")
        self._values = array("d")
        self._bucket_size = 1

    def add(self, step: int, value: float) -> None:
        self._steps.append(step)
        self._values.append(value if math.isfinite(value) else math.nan)
        if len(self._steps) > MAX_POINTS:
            self._thin()

    def points(self) -> tuple[list[int], list[float | None]]:
        """The steps and the values. None stands for NaN or an infinity, and is drawn as a gap."""
        return self._steps.tolist(), [None if math.isnan(v) else v for v in self._values]

    def _thin(self) -> None:
        steps, values = np.asarray(self._steps), np.asarray(self._values)
        while (
            kept := _extremes(steps // self._bucket_size, values)
        ).sum() > _POINTS_AFTER_THINNING:
            self._bucket_size *= 2
        self._steps = array("q", steps[kept].tobytes())
        self._values = array("d", values[kept].tobytes())


class SmoothedCurve(Curve):
    """A curve of the values' moving average, which is taken before thinning."""

    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self._smooth = MovingAverage(smoothing).add

    def add(self, step: int, value: float) -> None:
        Curve.add(self, step, self._smooth(value))


def _extremes(buckets: NDArray[np.int64], values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Mark the curve's two ends, and each bucket's lowest value, highest value and last NaN."""
    # NaN sorts last in both orders.
    rising, falling = np.lexsort((values, buckets)), np.lexsort((-values, buckets))
    firsts = np.flatnonzero(np.diff(buckets[rising], prepend=-1))
    lasts = rising[firsts - 1]
    kept = np.zeros(len(values), dtype=np.bool_)
    for indices in ([0, -1], rising[firsts], falling[firsts], lasts[np.isnan(values[lasts])]):
        kept[indices] = True
    return kept
