"""`traincore rewind`."""

from pathlib import Path

import click

from traincore._steering.rewind import rewind


@click.command("rewind")
@click.argument("folder", metavar="RUN", type=click.Path(path_type=Path))
@click.option(
    "--to-step", metavar="N", type=click.IntRange(min=0), required=True, help="A checkpoint's step."
)
@click.option(
    "--skip-batches",
    metavar="K",
    type=click.IntRange(min=0),
    default=0,
    help="Drop the next K batches. The steps go on from N + 1.",
)
def command(folder: Path, to_step: int, skip_batches: int) -> None:
    """Make the next start of the run in the folder RUN go on from an earlier checkpoint.

    Later checkpoints are moved aside, and later records are superseded. Nothing is deleted. The
    run must not be live.
    """
    done = rewind(folder, to_step, skip_batches=skip_batches)
    skip = f", and first drops {skip_batches:,} batch(es)" if skip_batches else ""
    click.echo(
        f"Rewound {click.format_filename(folder)} to step {to_step}. "
        f"The next start goes on from {done.checkpoint.path.name}{skip}."
    )
    if later := done.moved_aside:
        click.echo(f"Moved aside {len(later):,} later checkpoint(s), up to step {later[-1]}.")
    if done.earlier_attempt:
        click.echo(f"The history as it was is that of attempt={done.earlier_attempt}.")
