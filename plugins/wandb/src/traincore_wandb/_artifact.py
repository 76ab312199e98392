"""Remembering which checkpoint is best, and holding one for its upload."""

import json
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import traincore

_NOTE = "best/about.json"


class Upload(NamedTuple):
    folder: Path
    alias: str
    about: dict[str, Any]


def note_if_best(checkpoint: traincore.Checkpoint, info: traincore.SinkInfo) -> None:
    """A sink cannot ask the store which is best, so it keeps a note from attempt to attempt."""
    if checkpoint.rank == 1 and "best" in checkpoint.kept_for:
        note = {**_about(checkpoint), "path": os.path.relpath(checkpoint.path, info.run_folder)}
        (file := info.folder / _NOTE).parent.mkdir(exist_ok=True)
        traincore.write_atomically(file, json.dumps(note).encode())


def noted_best(info: traincore.SinkInfo) -> traincore.Checkpoint | None:
    """None also if it is gone: the store keeps its best, so there is a better one by now."""
    try:
        about = json.loads((info.folder / _NOTE).read_bytes())
        path = about.pop("path", info.folder / "best/files")
        best = traincore.Checkpoint(path=info.run_folder / path, **about)
    except (OSError, ValueError, TypeError):
        return None
    return best if best.path.exists() else None


def stage(checkpoint: traincore.Checkpoint, folder: Path, alias: str) -> Upload:
    """Hold its files by hard links, which take no room: the upload may come after rotation."""
    shutil.rmtree(folder, ignore_errors=True)
    if checkpoint.path.is_file():
        folder.mkdir(parents=True)
        _link(str(checkpoint.path), str(folder / checkpoint.path.name))
    else:
        shutil.copytree(checkpoint.path, folder, copy_function=_link)
    return Upload(folder, alias, _about(checkpoint))


def _about(checkpoint: traincore.Checkpoint) -> dict[str, Any]:
    return {"step": checkpoint.step, "epoch": checkpoint.epoch, "metrics": {**checkpoint.metrics}}


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every filesystem has them
        shutil.copyfile(source, target)
