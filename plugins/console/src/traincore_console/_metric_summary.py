"""Each metric's last, lowest and highest value, for the closing summary."""

from typing import NamedTuple

from traincore import BestValue, Record, join_name


class Place(NamedTuple):
    """Where in the run a value was logged."""

    epoch: int
    step: int


class MetricSummary:
    """One metric's last, lowest and highest value, each with its place."""

    def __init__(self, value: float, at: Place) -> None:
        self.last = value
        self.lowest, self.highest = BestValue("min", value=value), BestValue("max", value=value)
        self.last_at = self.lowest_at = self.highest_at = at

    def add(self, value: float, at: Place) -> None:
        self.last, self.last_at = value, at
        if self.lowest.update(value):
            self.lowest_at = at
        if self.highest.update(value):
            self.highest_at = at


def add_record(summaries: dict[str, MetricSummary], record: Record) -> None:
    """Add a record's numbers to the summaries, which are kept by full name."""
    at = Place(record.epoch, record.step)
    for bare_name, value in record.scalars.items():
        if (name := join_name(record.phase, bare_name)) in summaries:
            summaries[name].add(value, at)
        else:
            summaries[name] = MetricSummary(value, at)
