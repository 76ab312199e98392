"""`traincore save`."""

from pathlib import Path

import click

from traincore._steering.live import save


@click.command("save")
@click.argument("folder", metavar="RUN", type=click.Path(path_type=Path))
@click.option("--timeout", metavar="SECONDS", type=float, help="When to give up. By default never.")
def command(folder: Path, timeout: float | None) -> None:
    """Make the live run in the folder RUN save at its next boundary, and wait for the commit.

    It works from any machine that shares the folder. The run trains on.
    """
    checkpoint = save(folder, timeout=timeout)
    click.echo(f"Saved step {checkpoint.step}: {click.format_filename(checkpoint.path)}")
