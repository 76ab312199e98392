"""What is worked out from the records: moving averages, extremes, and which names are wanted."""

import math
from array import array
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from traincore import Record


def is_evaluation(phase: str) -> bool:
    return phase not in ("train", "epoch", "run")


def matches(patterns: Iterable[str], *names: str) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in patterns for name in names)


class MovingAverage:
    """An exponential moving average, divided by its weights' sum so that it has no start-up bias.

    A value that is not finite shows as it is, and the next one starts the average afresh.
    """

    def __init__(self, smoothing: float) -> None:
        self._smoothing = smoothing
        self._weight = 0.0
        self.value = math.nan

    def add(self, value: float) -> float:
        if math.isfinite(self.value):
            self._weight = self._smoothing * self._weight + 1
            share = 1 / self._weight
            self.value = (1 - share) * self.value + share * value
        else:
            self._weight, self.value = 1.0, value
        return self.value


class Curve(NamedTuple):
    steps: "array[float]"
    values: "array[float]"


class Point(NamedTuple):
    value: float
    epoch: int


class Extremes:
    """A metric's last, lowest and highest values. The first of equals wins, and NaN never does."""

    def __init__(self, value: float, epoch: int) -> None:
        self.last = self.lowest = self.highest = Point(value, epoch)

    def add(self, value: float, epoch: int) -> None:
        self.last = Point(value, epoch)
        if value < self.lowest.value:
            self.lowest = self.last
        elif value > self.highest.value:
            self.highest = self.last
        elif math.isnan(self.lowest.value):
            self.lowest = self.highest = self.last


def track(extremes: dict[str, Extremes], record: Record) -> None:
    """Add a record's numbers to the extremes, which are kept by full name."""
    for bare_name, value in record.scalars.items():
        if (name := f"{record.phase}/{bare_name}") in extremes:
            extremes[name].add(value, record.epoch)
        else:
            extremes[name] = Extremes(value, record.epoch)
