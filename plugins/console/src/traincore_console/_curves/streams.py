"""Smoothing, thinning and sampling a curve that arrives in pieces, in bounded memory."""

import numpy as np

from traincore import ConfigError
from traincore_console._curves.panels import Array, Points

MAX_BUCKETS = 2000  # there are at least half as many, which is still more than a panel's pixels


class Smoother:
    """`traincore.MovingAverage` for arrays of finite values."""

    def __init__(self, smoothing: float) -> None:
        self._smoothing = smoothing
        self._sum, self._count = 0.0, 0

    def __call__(self, values: Array) -> Array:
        if not self._smoothing or not values.size:
            return values
        sums = values * (1 - self._smoothing)
        sums[0] += self._smoothing * self._sum
        # Each round doubles how far back every sum reaches.
        reach, factor = 1, self._smoothing
        while reach < len(sums) and factor:
            sums[reach:] += factor * sums[:-reach]
            reach, factor = 2 * reach, factor * factor
        counts = np.arange(self._count + 1, self._count + 1 + len(sums))
        self._sum, self._count = sums[-1], self._count + len(sums)
        smoothed: Array = sums / -np.expm1(counts * np.log(self._smoothing))
        return smoothed


class Thinner:
    """Keeps the first and the last point, and the lowest and the highest of each bucket.

    A bucket is a stretch of consecutive points. When there are too many, pairs of them merge. The
    line through what is kept covers the same pixels as the whole, so no spike is lost.
    """

    def __init__(self) -> None:
        self.points = Points(np.empty(0), np.empty(0))
        self.places: Array = np.empty(0, np.int64)
        """Each kept point's place among all that were added."""
        self._count, self._width = 0, 2

    def add(self, points: Points) -> None:
        if not points.x.size:
            return
        places = np.concatenate([self.places, np.arange(len(points.x)) + self._count])
        x, y = map(np.concatenate, zip(self.points, points, strict=True))
        self._count += len(points.x)
        while self._count > self._width * MAX_BUCKETS:
            self._width *= 2
        kept = _extremes(y, places // self._width) if self._width > 2 else slice(None)
        self.points, self.places = Points(x[kept], y[kept]), places[kept]


def _extremes(values: Array, buckets: Array) -> Array:
    starts = np.flatnonzero(np.diff(buckets, prepend=-1))
    sizes = np.diff(starts, append=len(values))
    kept = [np.array([0, len(values) - 1])]
    for extreme in np.minimum, np.maximum:
        hits = np.flatnonzero(values == np.repeat(extreme.reduceat(values, starts), sizes))
        kept.append(hits[np.searchsorted(hits, starts)])
    return np.unique(np.concatenate(kept))


class Sampler:
    """A curve's values at given x, which ascend. They are NaN outside the curve's own range."""

    def __init__(self, x: Array) -> None:
        self.values = np.full(len(x), np.nan)
        self._x = x
        self._last = Points(np.empty(0), np.empty(0))

    def add(self, points: Points) -> None:
        if not points.x.size:
            return
        x, y = map(np.concatenate, zip(self._last, points, strict=True))
        if (np.diff(x) < 0).any():
            raise ConfigError(
                "--group-by needs an --x that never falls, and this one does. If each step logs "
                "its own count, use the running total: --x NAME:sum."
            )
        inside = slice(np.searchsorted(self._x, x[0]), np.searchsorted(self._x, x[-1], "right"))
        self.values[inside] = np.interp(self._x[inside], x, y)
        self._last = Points(x[-1:], y[-1:])
