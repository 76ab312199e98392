"""Holding on to a checkpoint by hard links, which cost no room and which rotation cannot touch."""

import json
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import traincore


class Upload(NamedTuple):
    folder: Path
    alias: str
    about: dict[str, Any]


def pin(checkpoint: traincore.Checkpoint, place: Path) -> None:
    """Replace what `place` holds, unless rotation has already taken the checkpoint."""
    partial = place.with_name(f".{place.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        _link_all(checkpoint.path, partial / "files")
    except (FileNotFoundError, shutil.Error):
        if checkpoint.path.exists():
            raise
        shutil.rmtree(partial, ignore_errors=True)
        return
    about = {"step": checkpoint.step, "epoch": checkpoint.epoch, "metrics": {**checkpoint.metrics}}
    (partial / "about.json").write_text(json.dumps(about))
    shutil.rmtree(place, ignore_errors=True)
    partial.rename(place)


def stage(place: Path, folder: Path, alias: str) -> Upload | None:
    """Link what is pinned into a folder that no later pin replaces: the upload may come late."""
    if not (place / "about.json").exists():
        return None
    shutil.rmtree(folder, ignore_errors=True)
    _link_all(place / "files", folder)
    return Upload(folder, alias, json.loads((place / "about.json").read_bytes()))


def _link_all(source: Path, folder: Path) -> None:
    if source.is_file():
        folder.mkdir(parents=True)
        _link(str(source), str(folder / source.name))
    else:
        shutil.copytree(source, folder, copy_function=_link)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every filesystem has them
        shutil.copyfile(source, target)
