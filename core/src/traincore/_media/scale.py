"""Scales numbers to the integer range of a pixel or an audio sample."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from traincore._media.capture import Array, HostCopy
from traincore._types.errors import LogError
from traincore._utils.messages import WarnOnce

Range: TypeAlias = tuple[float, float]
ValueRange: TypeAlias = Range | Literal["auto"] | None

_TOLERANCE = 0.01  # resizing and half precision overshoot a little
_warnings = WarnOnce()


@dataclass(frozen=True)
class Quantizer:
    """Maps a range of values onto the whole range of an integer dtype."""

    kind: str
    """The media class, for messages."""
    dtype: type[np.integer[Any]]
    """The output dtype. Input that has it already needs no `value_range`."""
    default_range: Range
    """The range that floats are taken to have."""

    def check_range(self, data: HostCopy, value_range: Any) -> ValueRange:
        """Return the range to use, or None if that depends on values still on a CUDA device."""
        if isinstance(value_range, str) and value_range == "auto":
            return "auto"
        if value_range is not None:
            return _checked(value_range)
        dtype, limits = data.buffer.dtype, np.iinfo(self.dtype)
        if dtype == self.dtype:
            return limits.min, limits.max
        if dtype.kind in "iu":
            raise LogError(self._unclear(f"its type is {dtype}, not float or {limits.dtype}"))
        if data.copy_done is not None:
            return None
        if problem := self._range_problem(data.values()):
            raise LogError(problem)
        return self.default_range

    def apply(self, values: Array, value_range: ValueRange) -> Array:
        """Quantizer and clip. NaN becomes zero: black, or silence."""
        limits = np.iinfo(self.dtype)
        if values.dtype == self.dtype and value_range == (limits.min, limits.max):
            return values
        low, high = self._bounds(values, value_range)
        with np.errstate(all="ignore"):
            # Everything is halved first, so that no difference overflows.
            scaled = values.astype(np.float64) / 2
            scaled -= low / 2
            scaled /= high / 2 - low / 2
            scaled *= limits.max - limits.min
            scaled += limits.min
        np.clip(scaled, limits.min, limits.max, out=scaled)
        return np.rint(np.nan_to_num(scaled, copy=False), out=scaled).astype(self.dtype)

    def _bounds(self, values: Array, value_range: ValueRange) -> Range:
        if isinstance(value_range, tuple):
            return value_range
        if value_range is None:
            if not (problem := self._range_problem(values)):
                return self.default_range
            _warnings.warn(self.kind, f"{problem} Using 'auto' for now.")
        low, high = _finite_min_max(values)
        if self.default_range[0] < 0:  # a signed signal keeps its zero
            return -max(-low, high), max(-low, high)
        return low, high

    def _range_problem(self, values: Array) -> str | None:
        low, high = _finite_min_max(values)
        if self.default_range[0] - _TOLERANCE <= low and high <= self.default_range[1] + _TOLERANCE:
            return None
        return self._unclear(
            f"its values run from {low:.4g} to {high:.4g}, outside {self.default_range}"
        )

    def _unclear(self, why: str) -> str:
        return (
            f"The range of this {self.kind} is unclear: {why}. "
            "Pass value_range=(low, high), or value_range='auto' to fit it to the values."
        )


def _finite_min_max(values: Array) -> Range:
    """The least and the greatest finite value."""
    low, high = float(values.min()), float(values.max())
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _checked(value_range: Any) -> Range:
    try:
        low, high = map(float, () if isinstance(value_range, str) else value_range)
    except (TypeError, ValueError, OverflowError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise LogError(
            f"value_range must be 'auto' or (low, high) with low < high, not {value_range!r:.100}."
        )
    return low, high
