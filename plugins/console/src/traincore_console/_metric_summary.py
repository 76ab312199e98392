"""Each metric's last, lowest and highest value, for the closing summary and `traincore runs`."""

from traincore import BestValue, Record, join_name


class MetricSummary:
    """One metric's last, lowest and highest value, each with its epoch."""

    def __init__(self, value: float, epoch: int) -> None:
        self.last = value
        self.lowest, self.highest = BestValue("min", value=value), BestValue("max", value=value)
        self.last_epoch = self.lowest_epoch = self.highest_epoch = epoch

    def add(self, value: float, epoch: int) -> None:
        self.last, self.last_epoch = value, epoch
        if self.lowest.update(value):
            self.lowest_epoch = epoch
        if self.highest.update(value):
            self.highest_epoch = epoch


def add_record(summaries: dict[str, MetricSummary], record: Record) -> None:
    """Add a record's numbers to the summaries, which are kept by full name."""
    for bare_name, value in record.scalars.items():
        if (name := join_name(record.phase, bare_name)) in summaries:
            summaries[name].add(value, record.epoch)
        else:
            summaries[name] = MetricSummary(value, record.epoch)
