"""`--group-by`: the runs that share some hparams, and their means."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from traincore_console._metric_names import unknown_name_error
from traincore_console._sweep.names import Names
from traincore_console._sweep.results import Column, RunResult

T = TypeVar("T")


class Spread(NamedTuple):
    """A value's mean over the runs that have it."""

    mean: float
    std: float | None
    """The sample's standard deviation, which one run does not have."""
    runs: int


class Group(NamedTuple):
    """Runs with equal values in some columns."""

    shared: dict[Column, Any]
    runs: list[RunResult]

    @property
    def label(self) -> str:
        return ", ".join(f"{column.name}={value}" for column, value in self.shared.items())

    def spread(self, column: Column) -> Spread | None:
        """A NaN makes the mean NaN: leaving out a run that diverged would flatter its group."""
        values = [value for run in self.runs if (value := run.get(column)) is not None]
        if not values:
            return None
        with np.errstate(all="ignore"):
            # Around the first value, so that equal values have a deviation of exactly 0.
            origin = float(values[0]) if math.isfinite(values[0]) else 0.0
            offsets = np.array(values, float) - origin
            std = float(offsets.std(ddof=1)) if len(values) > 1 else None
            return Spread(origin + float(offsets.mean()), std, len(values))


def group_columns(given: Iterable[str], names: Names) -> list[Column]:
    """Each of `given` is an hparam, `status`, or several of these with commas between them."""
    known = ["status", *names.hparams]
    columns = []
    for text in given:
        for name in [text] if text in known else map(str.strip, text.split(",")):
            found = names.matching(name)
            if not found or (found[0].kind != "hparam" and name != "status"):
                problem = f"Cannot group by {name!r}: no run has such an hparam."
                raise unknown_name_error(problem, name, known)
            columns.append(found[0])
    return columns


def grouped(runs: Iterable[RunResult], columns: Sequence[Column]) -> list[Group]:
    """In the order of their values. Runs that lack an hparam are with those where it is None."""
    by_key: dict[tuple[object, ...], Group] = {}
    for run in runs:
        shared = {column: run.get(column) for column in columns}
        # 1 and 1.0 are one setting, but True is another.
        key = tuple(v if type(v) in (int, float) else repr(v) for v in shared.values())
        by_key.setdefault(key, Group(shared, [])).runs.append(run)
    groups = list(by_key.values())
    for column in reversed(columns):
        groups = in_order(groups, [group.shared[column] for group in groups])
    return groups


def in_order(items: Sequence[T], values: Sequence[Any], reverse: bool = False) -> list[T]:
    """Sort by `values`: numbers before text, and None and NaN last in either direction."""

    def key(pair: tuple[T, Any]) -> tuple[bool, Any]:
        return (False, pair[1]) if isinstance(pair[1], int | float) else (True, str(pair[1]))

    def is_blank(value: Any) -> bool:
        return value is None or (isinstance(value, float) and math.isnan(value))

    pairs = list(zip(items, values, strict=True))
    filled = sorted((pair for pair in pairs if not is_blank(pair[1])), key=key, reverse=reverse)
    return [item for item, _ in filled] + [item for item, value in pairs if is_blank(value)]
