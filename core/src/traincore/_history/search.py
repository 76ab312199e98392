"""Finds the runs in some folders, and names them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from traincore._folder.run_file import RUN_FILE, read_run_file
from traincore._history.lineage import latest_attempt
from traincore._types.errors import ConfigError, HistoryError

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_runs(path: Paths) -> dict[str, Path]:
    """Return the folders of the runs in a folder, or in several, each under a name of its own.

    A run's name is its path below the folder. With several folders, it is its path below their
    common parent. Hidden folders are not searched, and a folder with no run is an error. A mirror
    that lies among the folders is left out if its run is found.
    """
    roots = [Path(path)] if isinstance(path, str | os.PathLike) else list(map(Path, path))
    if not roots:
        raise ConfigError("No folder was given. Pass a run's folder, a folder of runs, or a list.")
    parent = os.path.commonpath([root.resolve().parent for root in roots])
    runs: dict[str, Path] = {}
    seen = set()
    for root in roots:
        for folder in _runs_in(root):
            below = folder.relative_to(root)
            if len(roots) > 1 or folder == root:
                below = root.resolve().relative_to(parent) / below
            if (real := folder.resolve()) not in seen:
                seen.add(real)
                runs[f"./{below}" if str(below) in runs else str(below)] = folder
    return _without_mirrors(runs)


def _without_mirrors(runs: dict[str, Path]) -> dict[str, Path]:
    """A mirror has its run's id, and no journal."""
    if not (bare := {folder for folder in runs.values() if not latest_attempt(folder)}):
        return runs
    ids = {_id_of(folder) for folder in runs.values() if folder not in bare} - {None}
    return {name: it for name, it in runs.items() if it not in bare or _id_of(it) not in ids}


def _id_of(folder: Path) -> str | None:
    try:
        info = read_run_file(folder)
    except HistoryError:  # whoever reads the run reports that
        return None
    return info.id if info else None


def _runs_in(root: Path) -> list[Path]:
    if not root.is_dir():
        raise ConfigError(f"There is no folder {root}. Give a run's folder, or a folder of runs.")
    if not (folders := list(_walk(root))) and not latest_attempt(root):
        raise ConfigError(
            f"{root} is not a run's folder, and holds no run: there is no {RUN_FILE} in it or "
            "below it."
        )
    return folders or [root]


def _walk(root: Path) -> Iterator[Path]:
    seen = set()
    for parent, children, files in os.walk(root, followlinks=True):
        real = os.path.realpath(parent)
        children[:] = [] if real in seen else sorted(c for c in children if not c.startswith("."))
        if RUN_FILE in files and real not in seen:
            yield Path(parent)
        seen.add(real)
