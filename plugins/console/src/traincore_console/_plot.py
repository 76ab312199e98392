"""`traincore plot`: draws the curves of one or several runs to a file."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import click

from traincore import ConfigError, write_atomically
from traincore_console._metric_names import metrics_named, unknown_name_error
from traincore_console._series import read_series

_MAX_PANELS = 24


@click.command()
@click.argument(
    "folders", nargs=-1, required=True, metavar="RUN...", type=click.Path(path_type=Path)
)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The .png or .svg file to write.",
)
@click.option(
    "-m",
    "--metric",
    "patterns",
    multiple=True,
    metavar="NAME",
    help="Draw this metric or glob pattern. May be repeated. By default, all.",
)
@click.option(
    "--smoothing",
    default=0.9,
    show_default=True,
    type=click.FloatRange(0, 1, max_open=True),
    help="The weight of the past in the training curves' moving averages.",
)
@click.option("--log-y", is_flag=True, help="Use a logarithmic scale for the values.")
def plot(
    folders: Sequence[Path], output: Path, patterns: Sequence[str], smoothing: float, log_y: bool
) -> None:
    """Draw the curves of one or several runs, a panel for each metric."""
    kind = output.suffix.lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise ConfigError(f"Cannot tell the format of {output}. End its name with .png or .svg.")
    if find_spec("matplotlib") is None:
        raise ConfigError(
            "Plotting needs Matplotlib, the console plugin's extra [plot]: pip install matplotlib"
        )
    runs = {label: read_series(folder) for label, folder in _labelled(folders).items()}
    names = _chosen(patterns, list({name: None for curves in runs.values() for name in curves}))

    from traincore_console._figure import draw  # Matplotlib is optional, and slow to import

    picture = draw(runs, names, smoothing=smoothing, log_y=log_y, kind=kind)
    try:
        write_atomically(output, picture, durable=False)
    except OSError as error:
        raise ConfigError(f"Cannot write {output}: {error.strerror}.") from error


def _labelled(folders: Sequence[Path]) -> dict[str, Path]:
    """Label each run with its path relative to the runs' common parent folder."""
    real = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in real])
    return {str(path.relative_to(shared)): f for path, f in zip(real, folders, strict=True)}


def _chosen(patterns: Sequence[str], logged: list[str]) -> list[str]:
    if not logged:
        raise ConfigError("There is nothing to plot: no number has been logged yet.")
    chosen: dict[str, None] = {}
    for pattern in patterns or ["*"]:
        if not (names := metrics_named(pattern, logged)):
            raise unknown_name_error(
                f"None of these runs has a metric {pattern!r}.", pattern, logged
            )
        chosen |= dict.fromkeys(names)
    if len(chosen) > _MAX_PANELS:
        click.echo(
            f"Drawing the first {_MAX_PANELS} of {len(chosen)} metrics. Choose with --metric.",
            err=True,
        )
    return list(chosen)[:_MAX_PANELS]
