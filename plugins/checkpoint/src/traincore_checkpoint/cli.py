"""The command `traincore checkpoints`. Every subcommand that only reads works beside a live run."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import click

import traincore
from traincore import Checkpoint, ConfigError, DamagedCheckpointError, is_evaluation, split_name
from traincore_checkpoint._directory import CHECKPOINTS_FOLDER, CheckpointDirectory
from traincore_checkpoint._manifest import MANIFEST_FILE, Manifest, json_numbers
from traincore_checkpoint._pins import pin, unpin
from traincore_checkpoint._reading import CheckpointGoneError, read_manifest, verify
from traincore_checkpoint._retention import Retention

_METRICS_SHOWN = 4
_AVERAGE_ENTRY = re.compile(r"average(_\d+)?")  # as `traincore.fit` names it
_run_argument = click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))


@click.group()
def checkpoints() -> None:
    """List, verify, export, pin and prune a run's checkpoints."""


@checkpoints.command("list")
@_run_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_command(run: Path, as_json: bool) -> None:
    """Show the checkpoints of RUN, and why each is kept."""
    directory = _directory(run)
    listing = directory.listing()
    rows = list(map(_row, directory.describe(listing), listing.values()))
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
    is_one = (run / MANIFEST_FILE).exists()
    checked = damaged = 0
    for name, damage in [(run.name, _damage_in(run))] if is_one else _verify_all(_directory(run)):
        checked, damaged = checked + 1, damaged + bool(damage)
        click.echo(f"DAMAGED  {name}: {damage}" if damage else f"whole    {name}")
    click.echo(f"{damaged} of {checked} checkpoints are damaged.")
    raise SystemExit(1 if damaged else 0)


@checkpoints.command("export")
@_run_argument
@click.option("--best", is_flag=True, help="The best by the run's monitor.")
@click.option("--last", is_flag=True, help="The newest. This is the default.")
@click.option("--step", type=int, help="The one saved at this step.")
@click.option(
    "--entry", default="model", show_default=True, help="The state's entry that holds the weights."
)
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
@click.option(
    "--import",
    "modules",
    multiple=True,
    metavar="MODULE",
    help="Import this first, so that a .pt file keeps its tensor subclasses.",
)
def export_command(
    run: Path,
    best: bool,
    last: bool,
    step: int | None,
    entry: str,
    output: Path,
    force: bool,
    modules: tuple[str, ...],
) -> None:
    """Write the weights of one checkpoint of RUN to a .safetensors or .pt file."""
    if best + last + (step is not None) > 1:
        raise click.UsageError("Choose one of --best, --last and --step.")
    if output.suffix not in (".safetensors", ".pt", ".pth"):
        raise click.UsageError(f"Name the output NAME.safetensors or NAME.pt, not {output.name}.")
    if output.exists() and not force:
        raise click.UsageError(f"{output} exists. Choose another name, or add --force.")
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:
            raise click.UsageError(f"Cannot import {module}: {error}.") from error
    directory = _directory(run)
    while True:
        checkpoint = _choose(directory.describe(directory.listing()), run, best, step)
        from traincore_checkpoint._export import export  # imports torch

        with suppress(CheckpointGoneError):  # a live run rotated it away, so choose again
            entries = export(checkpoint.path, entry, output)
            break
    click.echo(f"Wrote the weights of step {checkpoint.step} to {output}.")
    averages = [name for name in entries if _AVERAGE_ENTRY.fullmatch(name)]
    if best and averages and entry not in averages:
        click.echo(
            f"These are the weights of {entry!r}. With average_decay, it is {averages[-1]!r} that "
            f"earned the best score: export it with --entry {averages[-1]}.",
            err=True,
        )


@checkpoints.command("pin")
@_run_argument
@click.option("--step", type=int, required=True, help="The one saved at this step.")
def pin_command(run: Path, step: int) -> None:
    """Keep a checkpoint of RUN from rotation and from prune. The run may be live."""
    click.echo(f"Pinned {click.format_filename(pin(run, step).path)}.")


@checkpoints.command("unpin")
@_run_argument
@click.option("--step", type=int, required=True, help="The one saved at this step.")
def unpin_command(run: Path, step: int) -> None:
    """Leave a checkpoint of RUN to the run's rules again. This itself deletes nothing."""
    if unpin(run, step):
        click.echo(f"Unpinned step {step}. The next rotation or prune may delete it.")
    else:
        click.echo(f"Step {step} was not pinned.")


@checkpoints.command("prune")
@_run_argument
@click.option("--keep-last", type=click.IntRange(min=1), help="Keep the newest N.")
@click.option("--keep-best", type=click.IntRange(min=0), help="Keep the best N by each monitor.")
@click.option("--keep-epochs", type=click.IntRange(min=0), help="Keep the newest N epoch ends.")
@click.option(
    "--keep-every-steps",
    type=click.IntRange(min=0),
    help="Keep only the multiples of N as milestones, or none for 0.",
)
@click.option("--max-bytes", type=click.IntRange(min=1), help="A disk budget.")
@click.option(
    "--drop-earlier",
    is_flag=True,
    help="Also delete the milestones and the best that only an earlier start's options keep.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
def prune_command(run: Path, drop_earlier: bool, dry_run: bool, **options: int | None) -> None:
    """Delete the checkpoints of RUN that no rule keeps.

    A rule that is not given is the run's own. One that is given replaces that of every start.
    """
    directory = _directory(run)
    given = {name: value for name, value in options.items() if value is not None}
    with nullcontext() if dry_run else traincore.lock_run(run):
        prunable = _prunable(directory, given, drop_earlier)
        unfinished = [] if dry_run and _is_live(run) else directory.unfinished()
        if not dry_run:
            directory.clear_unfinished()
            prunable = [manifest for manifest in prunable if directory.delete(manifest)]
        names = [each.name for each in unfinished] + [each.name for each in prunable]
    verb = "Would delete" if dry_run else "Deleted"
    click.echo("\n".join(f"{verb} {name}" for name in names) or "Nothing to delete.")


def _directory(run: Path) -> CheckpointDirectory:
    if not (run / CHECKPOINTS_FOLDER).is_dir():
        traincore.read_run(run)  # raises if this is no run's folder
    return CheckpointDirectory(run)


def _is_live(run: Path) -> bool:
    try:
        return traincore.read_run(run).status == "running"
    except ConfigError:  # it has no run.json
        return False


def _verify_all(directory: CheckpointDirectory) -> Iterator[tuple[str, str | None]]:
    """Each checkpoint's name and damage, oldest first, except any that a live run deletes.

    The newest is verified first, so that a run that rotates quickly still has one verified.
    """
    while names := list(directory.listing()):
        with suppress(CheckpointGoneError):
            newest = names.pop()
            damage = _damage_in(directory.path / newest)
            for name in names:
                with suppress(CheckpointGoneError):
                    yield name, _damage_in(directory.path / name)
            yield newest, damage
            return


def _damage_in(checkpoint: Path) -> str | None:
    try:
        verify(checkpoint)
    except CheckpointGoneError:
        raise
    except DamagedCheckpointError as error:
        return str(error)
    return None


def _prunable(
    directory: CheckpointDirectory, options: Mapping[str, int], drop_earlier: bool
) -> list[Manifest]:
    while True:
        with suppress(CheckpointGoneError):  # a dry run takes no lock, so the run may be live
            listing = directory.listing()
            manifests = [manifest for manifest in listing.values() if manifest]
            retention = Retention.of(manifests)
            if drop_earlier:
                retention = Retention(retention.policy, {})
            retention = retention.overridden(**options)
            reasons = retention.reasons_to_keep(manifests, directory.pinned(listing))
            kept = {name for name in reasons if reasons[name] != ["unchecked"]}
            if not directory.deletable(manifests, kept):
                return []
            verify(directory.path / list(listing)[-1])  # if it is damaged, the others are needed
            if not manifests[-1].finite and any(each.finite is None for each in manifests):
                from traincore_checkpoint._divergence import scan_unchecked  # imports torch

                scanned = scan_unchecked(directory.path, manifests)
                # That scan also counts buffers, so it is trusted only if it finds a finite one.
                has_finite = any(each.finite for each in scanned)
                kept |= set(retention.reasons_to_keep(scanned) if has_finite else reasons)
            return directory.deletable(manifests, kept)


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


def _row(checkpoint: Checkpoint, manifest: Manifest | None) -> dict[str, Any]:
    row = {
        "path": str(checkpoint.path),
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "metrics": {},
        "kept_for": checkpoint.kept_for,
        "rank": checkpoint.rank,
    }
    try:
        manifest = manifest or read_manifest(checkpoint.path)
        row["metrics"] = json_numbers(checkpoint.metrics)  # which may read the manifest again
    except DamagedCheckpointError as error:
        return row | {"size": None, "error": str(error)}
    return row | {
        "size": manifest.size,
        "time": manifest.time,
        "ends_epoch": manifest.ends_epoch,
        "monitor": manifest.policy.monitor,
        "finite": manifest.finite,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    name = Path(row["path"]).name
    if "error" in row:
        return [str(row["step"]), "", "", "(damaged)", "", name]
    metrics = row["metrics"]
    # The monitored metric comes first, and then those of evaluations.
    order = sorted(
        metrics, key=lambda n: (n != row["monitor"], not is_evaluation(split_name(n)[0]))
    )
    shown = [f"{n if n.isprintable() else repr(n)}={float(metrics[n]):.4g}" for n in order]
    shown[_METRICS_SHOWN:] = ["..."] if shown[_METRICS_SHOWN:] else []
    kept = ", ".join(row["kept_for"]) or "(nothing)"
    if row["finite"] is False:
        kept += " (not finite)"
    return [str(row["step"]), str(row["epoch"]), _size(row["size"]), kept, " ".join(shown), name]


def _size(size: float) -> str:
    for unit in ("KiB", "MiB", "GiB"):
        if (size := size / 1024) < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} TiB"
