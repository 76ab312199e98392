"""The best value of a monitored metric: following it as it comes, and ranking by it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from traincore._types.errors import ConfigError

Key = TypeVar("Key")


@dataclass(slots=True)
class BestValue:
    """The best of the values seen so far. NaN is never best, and the first of equals wins."""

    mode: Literal["min", "max"] = "min"
    """Whether lower or higher is better."""
    min_delta: float = 0.0
    """A value must beat the best by more than this."""
    value: float = math.nan
    """The best value, or NaN until there is one. Pass it to go on from a saved one."""

    def __post_init__(self) -> None:
        _check_mode(self.mode)

    def is_beaten_by(self, value: float) -> bool:
        """Whether this value would become the best."""
        if math.isnan(self.value):
            return not math.isnan(value)
        margin = self.min_delta or 0  # adding 0.0 would round a large integer
        return value < self.value - margin if self.mode == "min" else value > self.value + margin

    def update(self, value: float) -> bool:
        """Keep the value if it beats the best, and return whether it did."""
        if improved := self.is_beaten_by(value):
            self.value = value
        return improved


def best_first(values: Mapping[Key, float], mode: Literal["min", "max"] = "min") -> list[Key]:
    """The keys, from the best value to the worst. Equals keep their order, and NaN is left out."""
    _check_mode(mode)
    keys = (key for key, value in values.items() if not math.isnan(value))
    return sorted(keys, key=values.__getitem__, reverse=mode == "max")


def _check_mode(mode: str) -> None:
    if mode not in ("min", "max"):
        raise ConfigError(f"The mode is {mode!r}. Give 'min' if lower is better, or else 'max'.")
