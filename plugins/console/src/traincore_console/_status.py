"""`traincore status`."""

import json
from collections.abc import Iterator
from dataclasses import fields
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import click

import traincore
from traincore import Checkpoint, RunStatus
from traincore_console._durations import duration
from traincore_console._text import number, printable

_MOST_SECONDS_WITH_DATE = 365 * 86_400


@click.command()
@click.argument("folder", metavar="RUN", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
def status(folder: Path, as_json: bool) -> None:
    """Tell whether the run in the folder RUN is alive, and when it will end."""
    found = traincore.status(folder)
    if as_json:
        values = {field.name: getattr(found, field.name) for field in fields(found)}
        click.echo(json.dumps(values, indent=2, default=_checkpoint_as_json))
    else:
        click.echo("\n".join(map(printable, _lines(found))))


def _checkpoint_as_json(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"path": str(checkpoint.path), "step": checkpoint.step, "epoch": checkpoint.epoch}


def _lines(run: RunStatus) -> Iterator[str]:
    total = "" if run.total_steps is None else f" of {run.total_steps}"
    reason = f": {run.reason}" if run.reason else ""
    yield f"{run.status.capitalize()} at step {run.step}{total}{reason}"
    if run.stalled:
        yield "It may be hung: it has gone far longer without a batch than it did before."
    if run.attempt is not None:
        evaluating = run.phase and traincore.is_evaluation(run.phase)
        doing = f", evaluating {run.phase}" if evaluating else ""
        yield f"Attempt {run.attempt}: process {run.pid} on {run.host}{doing}"
    if run.seconds_since_step is not None:
        yield f"Last step: {duration(run.seconds_since_step)} ago"
    if speed := run.steps_per_second:
        yield f"Speed: {number(speed)} steps/s" if speed >= 1 else f"Speed: {1 / speed:.1f} s/step"
    if run.seconds_left is not None and not run.stalled:
        yield f"Time left: {duration(run.seconds_left)}{_ending(run.seconds_left)}"
    for name, checkpoint in (("Newest", run.newest_checkpoint), ("Best", run.best_checkpoint)):
        if checkpoint is not None:
            yield f"{name} checkpoint: {checkpoint.path}"


def _ending(seconds_left: float) -> str:
    if seconds_left > _MOST_SECONDS_WITH_DATE:  # such as with a `max_steps` that means no limit
        return ""
    end = datetime.now().astimezone() + timedelta(seconds=seconds_left)
    return f", until {end:%Y-%m-%d %H:%M %Z}"
