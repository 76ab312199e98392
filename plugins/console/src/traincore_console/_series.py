"""Reads a run's history as one series of points for each metric."""

from array import array
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from traincore import iter_history, join_name


class Series(NamedTuple):
    """One metric's points in one run."""

    steps: "array[float]"
    values: "array[float]"


def read_series(folder: Path) -> dict[str, Series]:
    """Every metric of the run in this folder, by full name."""
    by_name: dict[str, Series] = defaultdict(lambda: Series(array("d"), array("d")))
    for record in iter_history(folder):
        for name, value in record.values.items():
            series = by_name[join_name(record.phase, name)]
            series.steps.append(record.step)
            series.values.append(value)
    return dict(by_name)
