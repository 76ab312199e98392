"""`traincore plot`: draws the curves of runs, or of groups of them, to a file or the terminal."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np

from traincore import ConfigError, is_evaluation, split_name, write_atomically
from traincore_console._curves.panels import Picture
from traincore_console._curves.reading import average_panels, read_panels
from traincore_console._curves.x_axis import choose_x_axis
from traincore_console._metric_names import metrics_named, unknown_name_error
from traincore_console._smoothing import is_loss
from traincore_console._sweep import options
from traincore_console._sweep.groups import group_columns, grouped
from traincore_console._sweep.names import Names
from traincore_console._sweep.selection import Sweep
from traincore_console._text import printable

_KINDS = ("png", "svg", "pdf")
_MAX_PANELS = 24
_MAX_TERMINAL_PANELS = 4


@click.command()
@click.argument(
    "folders", nargs=-1, required=True, metavar="FOLDER...", type=click.Path(path_type=Path)
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The .png, .svg or .pdf file to write. By default, it draws in the terminal.",
)
@click.option(
    "-m",
    "--metric",
    "patterns",
    multiple=True,
    metavar="NAME",
    help="Draw this metric or glob pattern. May be repeated. By default, all in a file and "
    "the first four in the terminal.",
)
@options.where
@options.group_by
@click.option(
    "--x",
    default="step",
    show_default=True,
    metavar="NAME",
    help="Draw against step, epoch, time, a metric, or with NAME:sum a metric's running total.",
)
@click.option(
    "--smoothing",
    default=0.9,
    show_default=True,
    type=click.FloatRange(0, 1, max_open=True),
    help="The weight of the past in the training curves' moving averages.",
)
@click.option("--log-y", is_flag=True, help="Use a logarithmic scale for the values.")
@np.errstate(all="ignore")  # values near the largest float overflow
def plot(
    folders: Sequence[Path],
    output: Path | None,
    patterns: Sequence[str],
    where: Sequence[str],
    group_by: Sequence[str],
    x: str,
    smoothing: float,
    log_y: bool,
) -> None:
    """Draw the runs below each FOLDER, with a panel for each metric."""
    if output is not None:
        _check_output(output)
    sweep = Sweep(folders, where)
    by = group_columns(group_by, sweep.names)
    sweep.read(needs_run_file=bool(by))
    sweep.filter()
    if not sweep.runs:
        raise ConfigError(
            f"There is nothing to plot: none of the {sweep.found} runs passes --where."
        )
    if not (runs := [run for run in sweep.runs if run.logged]):
        raise ConfigError("There is nothing to plot: no number has been logged yet.")

    logged = Names(runs).metrics
    x_axis = choose_x_axis(x, [run.path for run in runs], logged)
    if lacking := [run for run in runs if x_axis.metric and x_axis.metric not in run.logged]:
        names = printable(", ".join(run.run for run in lacking))
        click.echo(f"Left out, as they did not log {printable(x)}: {names}.", err=True)
        runs = [run for run in runs if run not in lacking]
    # Against itself, a metric is a straight line.
    candidates = [name for name in logged if patterns or name != x_axis.metric or ":sum" in x]
    limit = _MAX_PANELS if output or patterns else _MAX_TERMINAL_PANELS
    metrics = _chosen(patterns, candidates, limit, has_epochs=any(run.epoch for run in runs))

    groups = {g.label: {run.run: run.path for run in g.runs} for g in grouped(runs, by) if by}
    panels = read_panels({run.run: run.path for run in runs}, metrics, x_axis, smoothing)
    panels = average_panels(panels, groups, x_axis) if groups else panels
    if not panels:
        raise ConfigError(f"There is nothing to plot: nothing else was logged after {x!r}.")
    drawn = {label for panel in panels for label in panel.curves}
    labels = [label for label in groups or [run.run for run in runs] if label in drawn]
    sizes = [len(groups[label]) for label in labels if groups]
    _show(Picture(panels, labels, x_axis.label, log_y, sizes), output)


def _kind(output: Path) -> str:
    return output.suffix.lower().removeprefix(".")


def _check_output(output: Path) -> None:
    if _kind(output) not in _KINDS:
        raise ConfigError(
            f"Cannot tell the format of {output}. End its name with .png or .svg, or with .pdf."
        )
    if find_spec("matplotlib") is None:
        raise ConfigError(
            "A file needs Matplotlib, the console plugin's extra [plot]: pip install matplotlib"
        )


def _chosen(
    patterns: Sequence[str], logged: list[str], limit: int, *, has_epochs: bool
) -> list[str]:
    rank = partial(_rank, has_epochs=has_epochs)
    chosen: dict[str, None] = {}
    for pattern in patterns:
        if not (names := metrics_named(pattern, logged)):
            raise unknown_name_error(
                f"None of these runs has a metric {pattern!r}.", pattern, logged
            )
        chosen |= dict.fromkeys(sorted(names, key=rank))
    names = list(chosen) or sorted(logged, key=rank)
    if len(names) > limit:
        click.echo(
            f"Drawing the first {limit} of {len(names)} metrics. Choose with --metric.", err=True
        )
    return names[:limit]


def _rank(name: str, has_epochs: bool) -> int:
    """Losses and evaluations come first, and the epochs' means of other values last."""
    phase, bare_name = split_name(name)
    if is_loss(bare_name) and phase != "epoch":
        return 0
    if is_loss(bare_name) and has_epochs:  # otherwise it is a single point
        return 2
    return 1 if is_evaluation(phase) else 3 if phase == "train" else 4


def _show(picture: Picture, output: Path | None) -> None:
    # Each library is imported only when it is needed, and Matplotlib is optional.
    if output is None:
        from traincore_console._curves import terminal

        has_colors = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        text = terminal.draw(
            picture, has_colors=has_colors, encoding=sys.stdout.encoding or "utf-8"
        )
        click.echo(text, color=has_colors)
        return
    from traincore_console._curves import figure

    try:
        write_atomically(output, figure.draw(picture, _kind(output)), durable=False)
    except OSError as error:
        raise ConfigError(f"Cannot write {output}: {error.strerror}.") from error
