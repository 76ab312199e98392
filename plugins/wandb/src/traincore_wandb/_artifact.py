"""Holding a checkpoint for its upload."""

import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import traincore


class Upload(NamedTuple):
    folder: Path
    alias: str
    about: dict[str, Any]


def stage(checkpoint: traincore.Checkpoint, folder: Path, alias: str) -> Upload:
    """Hold its files by hard links, which take no room: the upload may come after rotation."""
    shutil.rmtree(folder, ignore_errors=True)
    if checkpoint.path.is_file():
        folder.mkdir(parents=True)
        _link(str(checkpoint.path), str(folder / checkpoint.path.name))
    else:
        shutil.copytree(checkpoint.path, folder, copy_function=_link)
    about = {"step": checkpoint.step, "epoch": checkpoint.epoch, "metrics": {**checkpoint.metrics}}
    return Upload(folder, alias, about)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every filesystem has them
        shutil.copyfile(source, target)
