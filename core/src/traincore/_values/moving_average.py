"""Smoothing a noisy curve for display."""

import math

from traincore._types.errors import ConfigError


class MovingAverage:
    """An exponential moving average, divided by the sum of its weights to remove start-up bias.

    `smoothing` is the weight of the past, at least 0 and below 1. A NaN or an infinity is passed
    through, so that the user sees it, and is left out of the average. One overflow under mixed
    precision therefore neither spoils the average nor restarts it from a single noisy value.
    """

    def __init__(self, smoothing: float) -> None:
        if not 0 <= smoothing < 1:
            raise ConfigError(f"The smoothing is {smoothing}. It must be at least 0 and below 1.")
        self.value = math.nan
        """What `add` returned last."""
        self._smoothing = smoothing
        self._mean = self._weight = 0.0

    def add(self, value: float) -> float:
        """Take the next value, and return the one to show in its place."""
        if math.isfinite(value):
            self._weight = self._smoothing * self._weight + 1
            share = 1 / self._weight
            value = self._mean = (1 - share) * self._mean + share * value
        self.value = value
        return value
