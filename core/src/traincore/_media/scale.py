"""Mapping captured numbers onto the whole range of a pixel or of an audio sample."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from traincore._media.capture import Array, Capture
from traincore._types.errors import LogError
from traincore._utils.messages import WarnOnce

Range: TypeAlias = tuple[float, float]
ValueRange: TypeAlias = Range | Literal["auto"] | None

_SLACK = 0.01  # resizing and half precision overshoot a little
_warnings = WarnOnce()


@dataclass(frozen=True)
class Scale:
    kind: str
    dtype: type[np.integer[Any]]
    """What the numbers become. Those that have this type already need no range."""
    usual: Range
    """The range that floats are taken to have."""

    def settle(self, data: Capture, value_range: Any) -> ValueRange:
        """Check the range, at the call. None is left only for values still on their way."""
        if isinstance(value_range, str) and value_range == "auto":
            return "auto"
        if value_range is not None:
            return _checked(value_range)
        dtype, limits = data.unfilled.dtype, np.iinfo(self.dtype)
        if dtype == self.dtype:
            return limits.min, limits.max
        if dtype.kind in "iu":
            raise LogError(self._unclear(f"its type is {dtype}, not float or {limits.dtype}"))
        if data.arrival is not None:
            return None
        if complaint := self._complaint(data.values()):
            raise LogError(complaint)
        return self.usual

    def apply(self, values: Array, value_range: ValueRange) -> Array:
        """Scale and clip. NaN becomes zero: black, or silence."""
        limits = np.iinfo(self.dtype)
        if values.dtype == self.dtype and value_range == (limits.min, limits.max):
            return values
        low, high = self._bounds(values, value_range)
        with np.errstate(all="ignore"):
            # Halves, so that no difference overflows.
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
            if not (complaint := self._complaint(values)):
                return self.usual
            _warnings.warn(self.kind, f"{complaint} Using 'auto' for now.")
        low, high = _extent(values)
        if self.usual[0] < 0:  # a signed signal keeps its zero
            return -max(-low, high), max(-low, high)
        return low, high

    def _complaint(self, values: Array) -> str | None:
        low, high = _extent(values)
        if self.usual[0] - _SLACK <= low and high <= self.usual[1] + _SLACK:
            return None
        return self._unclear(f"its values run from {low:.4g} to {high:.4g}, outside {self.usual}")

    def _unclear(self, why: str) -> str:
        return (
            f"The range of this {self.kind} is unclear: {why}. "
            "Pass value_range=(low, high), or value_range='auto' to fit it to the values."
        )


def _extent(values: Array) -> Range:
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
