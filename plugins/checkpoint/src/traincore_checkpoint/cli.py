"""`traincore checkpoints`."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import traincore
from traincore import Checkpoint, ConfigError, DamagedCheckpointError
from traincore_checkpoint._manifest import read_manifest, spell_out, verify
from traincore_checkpoint._retention import Policy, reasons_to_keep
from traincore_checkpoint._shelf import FOLDER, Shelf

_METRICS_SHOWN = 4
_run_argument = click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))


@click.group()
def checkpoints() -> None:
    """List, verify, export and prune a run's checkpoints."""


@checkpoints.command("list")
@_run_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_command(run: Path, as_json: bool) -> None:
    """Show the checkpoints of RUN, and why each is kept."""
    shelf = _shelf(run)
    rows = [_row(checkpoint) for checkpoint in shelf.describe()]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    table = [["STEP", "EPOCH", "SIZE", "KEPT FOR", "METRICS", "NAME"], *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    click.echo("\n".join(lines) if rows else f"{run} has no checkpoints.")


@checkpoints.command("verify")
@_run_argument
def verify_command(run: Path) -> None:
    """Check every file of every checkpoint of RUN, or of the one checkpoint RUN."""
    is_one = (run / "manifest.json").exists()
    paths = [run] if is_one else [checkpoint.path for checkpoint in _shelf(run).describe()]
    damaged = 0
    for path in paths:
        try:
            verify(path)
            click.echo(f"whole    {path.name}")
        except DamagedCheckpointError as error:
            if path.exists():  # else a live run has just rotated it away
                damaged += 1
                click.echo(f"DAMAGED  {path.name}: {error}")
    click.echo(f"{damaged} of {len(paths)} checkpoints are damaged.")
    raise SystemExit(1 if damaged else 0)


@checkpoints.command("export")
@_run_argument
@click.option("--best", is_flag=True, help="The best by the run's monitor.")
@click.option("--last", is_flag=True, help="The newest. This is the default.")
@click.option("--step", type=int, help="The one saved at this step.")
@click.option("--entry", help="The entry of the state that holds the weights. [default: model]")
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
def export_command(
    run: Path,
    best: bool,
    last: bool,
    step: int | None,
    entry: str | None,
    output: Path,
    force: bool,
) -> None:
    """Write the weights of one checkpoint of RUN to a .safetensors or .pt file."""
    if best + last + (step is not None) > 1:
        raise click.UsageError("Choose one of --best, --last and --step.")
    if output.suffix not in (".safetensors", ".pt", ".pth"):
        raise click.UsageError(f"Name the output NAME.safetensors or NAME.pt, not {output.name}.")
    if output.exists() and not force:
        raise click.UsageError(f"{output} exists. Choose another name, or add --force.")
    checkpoint = _choose(_shelf(run).describe(), run, best, step)
    from traincore_checkpoint._export import export  # imports torch

    export(checkpoint.path, entry or "model", output)
    click.echo(f"Wrote the weights of step {checkpoint.step} to {output}.")


@checkpoints.command("prune")
@_run_argument
@click.option("--keep-last", type=click.IntRange(min=1))
@click.option("--keep-best", type=click.IntRange(min=0))
@click.option("--keep-epochs", type=click.IntRange(min=0))
@click.option("--keep-every-steps", type=click.IntRange(min=1))
@click.option("--max-bytes", type=click.IntRange(min=1))
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
def prune_command(run: Path, dry_run: bool, **rules: int | None) -> None:
    """Delete the checkpoints of RUN that no rule keeps. A rule not given is the run's own."""
    shelf = _shelf(run)
    changes: dict[str, Any] = {name: value for name, value in rules.items() if value is not None}
    with nullcontext() if dry_run else traincore.lock_run(run):
        manifests = shelf.manifests()
        policy = replace(manifests[-1].policy if manifests else Policy(), **changes)
        surplus = shelf.surplus(manifests, reasons_to_keep(manifests, policy))
        if surplus:  # the newest must be worth keeping before the others go
            verify(shelf.path / list(shelf.contents())[-1])
        names = [*(path.name for path in shelf.unfinished()), *(each.name for each in surplus)]
        if not dry_run:
            shelf.clear_unfinished()
            for manifest in surplus:
                shelf.delete(manifest)
    verb = "Would delete" if dry_run else "Deleted"
    click.echo("\n".join(f"{verb} {name}" for name in names) or "Nothing to delete.")


def _shelf(run: Path) -> Shelf:
    if not (run / FOLDER).is_dir():
        traincore.read_run(run)  # says so if this is no run's folder
    return Shelf(run)


def _choose(found: list[Checkpoint], run: Path, best: bool, step: int | None) -> Checkpoint:
    if not found:
        raise ConfigError(f"{run} has no checkpoints.")
    if best:
        wanted = [checkpoint for checkpoint in found if checkpoint.rank == 1]
        problem = "has a score. Train with the checkpoint option monitor, or use --last"
    else:
        wanted = [checkpoint for checkpoint in found if step in (None, checkpoint.step)]
        problem = f"is at step {step}. The steps are {', '.join(str(c.step) for c in found)}"
    if not wanted:
        raise ConfigError(f"No checkpoint of {run} {problem}.")
    return wanted[-1]


def _row(checkpoint: Checkpoint) -> dict[str, Any]:
    row = {
        "path": str(checkpoint.path),
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "metrics": spell_out(checkpoint.metrics),
        "kept_for": checkpoint.kept_for,
        "rank": checkpoint.rank,
    }
    try:
        manifest = read_manifest(checkpoint.path)
    except DamagedCheckpointError as error:
        return row | {"size": None, "error": str(error)}
    facts = {"ends_epoch": manifest.ends_epoch, "monitor": manifest.policy.monitor}
    return row | {"size": manifest.size, "time": manifest.time, **facts}


def _cells(row: dict[str, Any]) -> list[str]:
    name = Path(row["path"]).name
    if "error" in row:
        return [str(row["step"]), "", "", "(damaged)", "", name]
    metrics = row["metrics"]
    # The monitored metric first, then evaluations.
    order = sorted(metrics, key=lambda n: (n != row["monitor"], n.startswith(("train/", "epoch/"))))
    shown = [f"{n if n.isprintable() else repr(n)}={float(metrics[n]):.4g}" for n in order]
    shown[_METRICS_SHOWN:] = ["..."] if shown[_METRICS_SHOWN:] else []
    kept = ", ".join(row["kept_for"]) or "(nothing)"
    return [str(row["step"]), str(row["epoch"]), _size(row["size"]), kept, " ".join(shown), name]


def _size(size: float) -> str:
    for unit in ("KiB", "MiB", "GiB"):
        if (size := size / 1024) < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} TiB"
