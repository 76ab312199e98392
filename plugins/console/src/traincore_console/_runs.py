"""`traincore runs`: compares the runs below some folders in a table."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from traincore import ConfigError, is_evaluation, split_name
from traincore_console._metric_names import unknown_name_error
from traincore_console._sweep import options
from traincore_console._sweep.groups import Group, group_columns, grouped, in_order
from traincore_console._sweep.names import Names, metric_columns
from traincore_console._sweep.reports import GroupsReport, RunsReport
from traincore_console._sweep.results import MODES, Column
from traincore_console._sweep.selection import Sweep
from traincore_console._text import encodable, printable, width

_DEFAULT_METRICS = 6


@click.command()
@click.argument(
    "folder", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "-m",
    "--metric",
    "patterns",
    multiple=True,
    metavar="NAME",
    help="Show the last value of this metric or glob pattern, or with NAME:min or NAME:max its "
    "extreme. May be repeated. By default, the first six evaluation metrics.",
)
@options.where
@options.group_by
@click.option(
    "--at",
    metavar="NAME:min|max",
    help="Show the step and the metrics as of each run's best step by this metric, not its last.",
)
@click.option(
    "--sort", default="run", metavar="NAME", help="run, status, step, an hparam or a metric."
)
@click.option("--reverse", is_flag=True, help="Put the highest first.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the table as CSV, with every digit.")
def runs(
    folder: Sequence[Path],
    patterns: Sequence[str],
    where: Sequence[str],
    group_by: Sequence[str],
    at: str | None,
    sort: str,
    reverse: bool,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Compare the runs below each FOLDER."""
    if as_json and as_csv:
        raise ConfigError("--json and --csv do not go together. Choose one.")
    if at is not None and at.rpartition(":")[2] not in MODES:
        raise ConfigError(f"--at {at!r} does not say what is best. Add :min or :max to the name.")
    sweep = Sweep(folder, where)
    by = group_columns(group_by, sweep.names)
    is_sorted_by_metric = not sweep.names.matching(sort) and not (by and sort == "count")
    metrics = _read(sweep, patterns, [*filter(None, [at]), *[sort] * is_sorted_by_metric])

    order = Column("own", sort)
    if sweep.runs:
        if at is not None:
            at = _go_back_to_best(sweep, at)
            metrics.append(at.rpartition(":")[0])
        if not (by and sort == "count"):
            order = sweep.names.one(sort, "sort by")
            metrics += [order.name] if order.kind == "metric" else []
    metrics = list(dict.fromkeys(metrics))
    sweep.filter()

    report: RunsReport | GroupsReport
    if by:
        groups = grouped([run for run in sweep.runs if run.status != "unreadable"], by)
        report = GroupsReport(_sorted_groups(groups, order, reverse), by, metrics, at)
    else:
        ordered = in_order(sweep.runs, [run.get(order) for run in sweep.runs], reverse)
        report = RunsReport(ordered, metrics, at)
    if not sweep.runs:
        click.echo(f"None of the {sweep.found} runs passes --where.", err=True)
    if as_json or as_csv:
        click.echo(report.json() if as_json else report.csv(), nl=False)
    elif sweep.runs:
        _show(report.table(), at, is_plain=not (at or by))


def _read(sweep: Sweep, patterns: Sequence[str], others: Sequence[str]) -> list[str]:
    """Read what will be shown or used, and return the metrics to show."""
    sweep.read([*patterns, *others], also=lambda name: not patterns and _is_evaluated(name))
    logged = Names(sweep.runs).metrics
    if not patterns:
        if not (metrics := list(filter(_is_evaluated, logged))[:_DEFAULT_METRICS]) and logged:
            sweep.read(others, also=(metrics := logged[:_DEFAULT_METRICS]).__contains__)
        return metrics
    for pattern in patterns if sweep.runs else ():
        if not metric_columns(pattern, logged):
            raise unknown_name_error(
                f"None of these runs has a metric {pattern!r}.", pattern, logged
            )
    return [column for pattern in patterns for column in metric_columns(pattern, logged)]


def _is_evaluated(name: str) -> bool:
    return is_evaluation(split_name(name)[0])


def _go_back_to_best(sweep: Sweep, at: str) -> str:
    """Returns `at` with the metric's full name."""
    at = sweep.names.one(at, "find the best step by").name
    for run in sweep.runs:
        if run.status != "unreadable":
            sweep.guard(run, partial(run.go_back_to, at))
    return at


def _sorted_groups(groups: list[Group], order: Column, reverse: bool) -> list[Group]:
    def value_of(group: Group) -> object:
        if order == Column("own", "count"):
            return len(group.runs)
        if order.kind == "metric" or order == Column("own", "step"):
            return spread.mean if (spread := group.spread(order)) else None
        if order not in group.shared:
            raise ConfigError(
                f"Cannot sort groups by {order.name!r}, as they are not grouped by it. "
                "Sort by what they are grouped by, count, step or a metric."
            )
        return group.shared[order]

    if order == Column("own", "run"):
        return groups[::-1] if reverse else groups
    return in_order(groups, list(map(value_of, groups)), reverse)


def _show(lines: list[str], at: str | None, *, is_plain: bool) -> None:
    """The last values and the best often name different winners, so the header says which."""
    note = f"(best step, by {printable(at)})" if at else "(last values)"
    # Scripts read the plain table's header as a list of its columns.
    is_for_a_script = is_plain and not sys.stdout.isatty()
    if not is_for_a_script:
        lines[0] += " " * (max(map(width, lines)) - width(lines[0]) + 2) + note
    click.echo(encodable("\n".join(lines), sys.stdout.encoding or "utf-8"))
    if is_for_a_script:
        click.echo(note, err=True)
