"""`traincore fork`."""

from pathlib import Path

import click

from traincore._steering.fork import fork


@click.command("fork")
@click.argument("folder", metavar="RUN", type=click.Path(path_type=Path))
@click.argument("new_folder", metavar="NEW", type=click.Path(path_type=Path))
@click.option(
    "--at-step", metavar="N", type=click.IntRange(min=0), required=True, help="A checkpoint's step."
)
def command(folder: Path, new_folder: Path, at_step: int) -> None:
    """Make a run in the folder NEW from a checkpoint of RUN, with its history up to there.

    RUN may be live. It is not changed, and may be deleted afterwards.
    """
    new = fork(folder, new_folder, at_step)
    click.echo(
        f"Forked {click.format_filename(folder)} at step {at_step} into "
        f"{click.format_filename(new_folder)}, with the id {new.id}. "
        "Start the script with that folder, and with a mirror of its own if it has one."
    )
