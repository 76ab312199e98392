"""`traincore attempts`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import click

import traincore
from traincore import AttemptInfo
from traincore_console._durations import duration
from traincore_console._text import omitted, printable, table

_HEADER = (
    "attempt",
    "outcome",
    "steps",
    "lost",
    "check",
    "between",
    "restore",
    "training",
    "saves",
)
_MOST_CHANGES = 20
_LONGEST_VALUE = 60


@click.command()
@click.argument("folder", metavar="RUN", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print a list, with an object for each.")
def attempts(folder: Path, as_json: bool) -> None:
    """List each start of the run in the folder RUN, and where its time went."""
    found = traincore.attempts(folder)
    if as_json:
        click.echo(json.dumps([asdict(attempt) for attempt in found], indent=2))
        return
    header, *rows = table(_HEADER, [_cells(attempt) for attempt in found])
    click.echo(header)
    for row, attempt in zip(rows, found, strict=True):
        click.echo("\n".join([row, *_notes(attempt)]))
    click.echo(_kept_share(found))


def _cells(attempt: AttemptInfo) -> list[object]:
    steps = f"{attempt.from_step + 1}-{attempt.to_step}" if attempt.steps else "none"
    times = (
        attempt.between_seconds,
        attempt.restore_seconds,
        attempt.training_seconds,
        attempt.save_seconds,
    )
    facts = attempt.number, attempt.outcome, steps, attempt.lost_steps, attempt.resume_check
    return [*facts, *map(duration, times)]


def _notes(attempt: AttemptInfo) -> Iterator[str]:
    for name, values in list(attempt.changes.items())[:_MOST_CHANGES]:
        old, new = (printable(json.dumps(v, ensure_ascii=False), _LONGEST_VALUE) for v in values)
        yield f"  changed {printable(name)}: {old} -> {new}"
    yield from omitted(len(attempt.changes) - _MOST_CHANGES, "change")
    if attempt.reason:
        yield f"  cause: {printable(attempt.reason)}"


def _kept_share(found: Sequence[AttemptInfo]) -> str:
    # A start that comes after the last step, such as one that only evaluates, would dilute it.
    counted = found[: max((index + 1 for index, each in enumerate(found) if each.steps), default=0)]
    if not counted:
        return "No attempt has run a step."
    if any(each.training_seconds is None for each in counted):
        return "The share of time that was kept is not known: an attempt left no time of its end."
    wall = sum(
        seconds or 0
        for each in counted
        for seconds in (
            each.between_seconds,
            each.restore_seconds,
            each.training_seconds,
            each.save_seconds,
        )
    )
    kept = sum(each.kept_seconds or 0 for each in counted)
    share = kept / wall if wall else 1
    return f"{share:.0%} of the wall time of {duration(wall)} made progress that was kept."
