"""`traincore stop`."""

from pathlib import Path

import click

from traincore._steering.live import stop


@click.command("stop")
@click.argument("folder", metavar="RUN", type=click.Path(path_type=Path))
@click.option("--timeout", metavar="SECONDS", type=float, help="When to give up. By default never.")
def command(folder: Path, timeout: float | None) -> None:
    """Make the live run in the folder RUN save and stop at its next boundary, and wait for its end.

    It works from any machine that shares the folder. The script goes on after its loops, and exits
    with 0. The same command starts it again.
    """
    outcome = stop(folder, timeout=timeout)
    name = click.format_filename(folder)
    if outcome == "stopped":
        click.echo(f"Stopped {name} at step {outcome.step}.")
    elif outcome == "completed":
        click.echo(f"{name} completed at step {outcome.step}, before it could stop.")
    else:
        reason = f": {outcome.reason}" if outcome.reason else "."
        raise click.ClickException(f"{name} ended as {outcome}, and not as stopped{reason}")
