"""Runs, or groups of them, as a table, as CSV and as JSON."""

import csv
import io
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from traincore import escape_cell
from traincore_console._sweep.groups import Group, Spread
from traincore_console._sweep.results import OWN_COLUMNS, Column, RunResult
from traincore_console._text import number, table

_STEP = Column("own", "step")


@dataclass
class RunsReport:
    """A row for each run."""

    runs: Sequence[RunResult]
    metrics: Sequence[str]
    at: str | None

    def table(self) -> list[str]:
        hparams = self._differing()
        rows = [
            # Hparams are shown in full, as rounding could hide a difference.
            self._row(run, [str(run.hparams.get(name, "")) for name in hparams])
            for run in self.runs
        ]
        return table([*OWN_COLUMNS, *hparams, *self.metrics], rows)

    def csv(self) -> str:
        hparams = self._differing()
        rows = [self._row(run, map(run.hparams.get, hparams)) for run in self.runs]
        return _csv([*OWN_COLUMNS, *hparams, *self.metrics], rows, self.at)

    def json(self) -> str:
        objects = [
            {
                "run": run.run,
                "path": str(run.path.resolve()),
                "status": run.status,
                "step": run.step,
                "hparams": run.hparams,
                "metrics": {
                    n: _json_number(run.values[n]) for n in self.metrics if n in run.values
                },
            }
            for run in self.runs
        ]
        return _json(objects, self.at)

    def _row(self, run: RunResult, hparams: Iterable[object]) -> list[object]:
        return [run.run, run.status, run.step, *hparams, *map(run.values.get, self.metrics)]

    def _differing(self) -> list[str]:
        hparams = [run.hparams for run in self.runs if run.status != "unreadable"]
        names = {name: None for each in hparams for name in each}
        return [name for name in names if len({repr(each.get(name, ...)) for each in hparams}) > 1]


@dataclass
class GroupsReport:
    """A row for each group."""

    groups: Sequence[Group]
    by: Sequence[Column]
    metrics: Sequence[str]
    at: str | None

    def table(self) -> list[str]:
        rows = [
            [
                *(str(group.shared[column]) for column in self.by),
                len(group.runs),
                *(_spread_text(group.spread(each), len(group.runs)) for each in self._averaged),
            ]
            for group in self.groups
        ]
        return table([*(column.name for column in self.by), "count", "step", *self.metrics], rows)

    def csv(self) -> str:
        header = [*(column.name for column in self.by), "count"]
        header += [f"{c.name}:{part}" for c in self._averaged for part in ("mean", "std", "count")]
        rows = [
            [
                *(group.shared[column] for column in self.by),
                len(group.runs),
                *(
                    part
                    for each in self._averaged
                    for part in group.spread(each) or (None, None, 0)
                ),
            ]
            for group in self.groups
        ]
        return _csv(header, rows, self.at)

    def json(self) -> str:
        objects = [
            {
                "group": {column.name: value for column, value in group.shared.items()},
                "count": len(group.runs),
                "runs": [run.run for run in group.runs],
                "step": _spread_object(group.spread(_STEP)),
                "metrics": {
                    name: _spread_object(spread)
                    for name in self.metrics
                    if (spread := group.spread(Column("metric", name)))
                },
            }
            for group in self.groups
        ]
        return _json(objects, self.at)

    @property
    def _averaged(self) -> list[Column]:
        return [_STEP, *(Column("metric", name) for name in self.metrics)]


def _spread_text(spread: Spread | None, runs: int) -> str:
    if spread is None:
        return ""
    deviation = "" if spread.std is None else f" ± {number(spread.std)}"
    return number(spread.mean) + deviation + (f" (n={spread.runs})" if spread.runs < runs else "")


def _spread_object(spread: Spread | None) -> dict[str, Any] | None:
    if spread is None:
        return None
    std = None if spread.std is None else _json_number(spread.std)
    return {"mean": _json_number(spread.mean), "std": std, "count": spread.runs}


def _json_number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _json(objects: Sequence[dict[str, Any]], at: str | None) -> str:
    return json.dumps([each | {"at": at} if at else each for each in objects], indent=2) + "\n"


def _csv(header: Sequence[str], rows: Sequence[Sequence[object]], at: str | None) -> str:
    if at:
        header, rows = [*header, "at"], [[*row, at] for row in rows]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        map(_csv_cell, line) for line in (header, *rows)
    )
    return text.getvalue()


def _csv_cell(value: object) -> object:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return escape_cell(value.encode(errors="backslashreplace").decode())
    return value
