"""`traincore runs`: lists the runs below a folder in a table."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from traincore import (
    ConfigError,
    TraincoreError,
    flatten_hparams,
    is_evaluation,
    iter_history,
    read_run,
    split_name,
    warn,
)
from traincore_console._metric_names import metrics_named, unknown_name_error
from traincore_console._metric_summary import MetricSummary, add_record
from traincore_console._text import printable, table

_OWN_COLUMNS = ("run", "status", "step")
_DEFAULT_METRICS = 6


@dataclass
class _RunRow:
    """One run's line in the table."""

    run: str
    path: Path
    status: str = "unreadable"
    step: int | None = None
    hparams: dict[str, Any] = field(default_factory=dict)
    logged: list[str] = field(default_factory=list)
    """The full names of its metrics."""
    values: dict[str, float] = field(default_factory=dict)
    """By full name, and by full name with `:min` and `:max`."""

    def get(self, column: str) -> Any:
        if column in _OWN_COLUMNS:
            return getattr(self, column)
        return self.values.get(column, self.hparams.get(column))


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "-m",
    "--metric",
    "patterns",
    multiple=True,
    metavar="NAME",
    help="Show the last value of this metric or glob pattern, or with NAME:min or NAME:max its "
    "extreme. May be repeated. By default, the first six evaluation metrics.",
)
@click.option(
    "--sort", default="run", metavar="NAME", help="run, status, step, an hparam or a metric."
)
@click.option("--reverse", is_flag=True, help="Put the highest first.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def runs(folder: Path, patterns: Sequence[str], sort: str, reverse: bool, as_json: bool) -> None:
    """Compare the runs below FOLDER."""
    rows = [_read(path, folder) for path in _run_folders(folder)]
    if not rows:
        raise ConfigError(f"{folder} holds no run: there is no run.json in it or below it.")
    logged = list({name: None for row in rows for name in row.logged})
    hparams = list({name: None for row in rows for name in row.hparams})

    metrics = [] if patterns else _default_metrics(logged)
    for pattern in patterns:
        if not (columns := _metric_columns(pattern, logged)):
            raise unknown_name_error(
                f"No run in {folder} has a metric {pattern!r}.", pattern, logged
            )
        metrics += columns
    if sort not in (*_OWN_COLUMNS, *hparams):
        if len(columns := _metric_columns(sort, logged)) != 1:
            choices = columns or [*_OWN_COLUMNS, *hparams, *logged]
            raise unknown_name_error(f"Cannot sort by {sort!r}.", sort, choices)
        metrics.append(sort := columns[0])
    metrics = list(dict.fromkeys(metrics))
    rows = _sorted(rows, sort, reverse)

    if as_json:
        click.echo(json.dumps([_as_object(row, metrics) for row in rows], indent=2))
    else:
        differing = [name for name in hparams if _differs(rows, name)]
        cells = [_as_cells(row, differing, metrics) for row in rows]
        click.echo("\n".join(table([*_OWN_COLUMNS, *differing, *metrics], cells)))


def _run_folders(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, children, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        children[:] = [] if real in seen else sorted(c for c in children if not c.startswith("."))
        if "run.json" in files and real not in seen:
            yield Path(parent)
        seen.add(real)


def _read(path: Path, root: Path) -> _RunRow:
    absolute = path.resolve()
    row = _RunRow(absolute.name if path == root else str(path.relative_to(root)), absolute)
    metrics: dict[str, MetricSummary] = {}
    step = 0
    try:
        info = read_run(path)
        for record in iter_history(path):
            step = record.step
            add_record(metrics, record)
    except TraincoreError as error:
        warn(printable(str(error)))
        return row
    row.status, row.step = info.status, step
    row.hparams, row.logged = flatten_hparams(info.hparams), list(metrics)
    for name, metric in metrics.items():
        row.values |= {f"{name}:min": metric.lowest.value, f"{name}:max": metric.highest.value}
    row.values |= {name: metric.last for name, metric in metrics.items()}
    return row


def _default_metrics(logged: list[str]) -> list[str]:
    evaluated = [name for name in logged if is_evaluation(split_name(name)[0])]
    return (evaluated or logged)[:_DEFAULT_METRICS]


def _metric_columns(pattern: str, logged: list[str]) -> list[str]:
    stem, _, extreme = pattern.rpartition(":")
    if extreme in ("min", "max") and pattern not in logged:
        return [f"{name}:{extreme}" for name in metrics_named(stem, logged)]
    return metrics_named(pattern, logged)


def _differs(rows: list[_RunRow], hparam: str) -> bool:
    return len({repr(row.hparams.get(hparam, ...)) for row in rows if row.step is not None}) > 1


def _sorted(rows: list[_RunRow], column: str, reverse: bool) -> list[_RunRow]:
    """Numbers before text, and rows with no value or NaN last in either direction."""

    def key(row: _RunRow) -> tuple[bool, Any]:
        value = row.get(column)
        return (False, value) if isinstance(value, int | float) else (True, str(value))

    def is_blank(row: _RunRow) -> bool:
        value = row.get(column)
        return value is None or (isinstance(value, float) and math.isnan(value))

    filled = sorted((row for row in rows if not is_blank(row)), key=key, reverse=reverse)
    return filled + [row for row in rows if is_blank(row)]


def _as_cells(row: _RunRow, hparams: list[str], metrics: list[str]) -> list[object]:
    in_full = [
        str(row.hparams.get(name, "")) for name in hparams
    ]  # rounding could hide a difference
    return [row.run, row.status, row.step, *in_full, *map(row.values.get, metrics)]


def _as_object(row: _RunRow, metrics: list[str]) -> dict[str, Any]:
    values = {name: row.values[name] for name in metrics if name in row.values}
    return {
        "run": row.run,
        "path": str(row.path),
        "status": row.status,
        "step": row.step,
        "hparams": row.hparams,
        "metrics": {name: v if math.isfinite(v) else str(v) for name, v in values.items()},
    }
