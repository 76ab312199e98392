"""The distribution of a tensor's values."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from traincore._media.capture import Array, capture
from traincore._media.lazy import Lazy
from traincore._types.errors import LogError
from traincore._types.records import Media

_MAX_BINS = 512  # the most that W&B takes


class Buckets(NamedTuple):
    """A summary of the finite values. If there are none, every field but `edges` is zero."""

    edges: tuple[float, ...]
    """Ascending, with one more item than `counts`. The last bucket includes its right edge."""
    counts: tuple[int, ...]
    min: float
    max: float
    total: int
    """How many values were counted."""
    sum: float
    sum_squares: float


class Histogram(Media):
    """Values of any shape, counted in `bins` equal buckets. NaN and infinities are left out."""

    def __init__(self, values: Any, *, bins: int = 64) -> None:
        if not isinstance(bins, int | np.integer) or not 1 <= bins <= _MAX_BINS:
            raise LogError(f"bins must be a whole number from 1 to {_MAX_BINS}, not {bins!r:.100}.")
        captured = capture("Histogram", values)
        self._size, self._nbytes = captured.buffer.size, captured.buffer.nbytes
        self._buckets = Lazy(lambda: _count(captured.values(), int(bins)))

    def buckets(self) -> Buckets:
        """A named tuple of `edges`, `counts`, `min`, `max`, `total`, `sum` and `sum_squares`."""
        return self._buckets()

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def __repr__(self) -> str:
        return f"<Histogram of {self._size} values>"


def _count(values: Array, bins: int) -> Buckets:
    with np.errstate(all="ignore"):
        finite = values.astype(np.float64, copy=False).ravel()
        finite = finite[np.isfinite(finite)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        edges = _edges(low, high, bins)
        return Buckets(
            edges=tuple(edges.tolist()),
            counts=tuple(np.histogram(finite, edges)[0].tolist()),
            min=low,
            max=high,
            total=finite.size,
            sum=float(finite.sum()),
            sum_squares=float(np.square(finite, out=finite).sum()),
        )


def _edges(low: float, high: float, bins: int) -> Array:
    """Evenly spaced edges. NumPy's own fail on a range that is very narrow or very wide."""
    narrowest = 16 * bins * math.ulp(max(-low, high))
    if high - low < narrowest:
        margin, largest = max(0.5, narrowest), sys.float_info.max
        low, high = max(low - margin, -largest), min(high + margin, largest)
    share = np.linspace(0, 1, bins + 1)
    return low * (1 - share) + high * share
