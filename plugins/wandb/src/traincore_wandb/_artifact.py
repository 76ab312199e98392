"""Staging a checkpoint's files for upload as an artifact."""

import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import traincore


class StagedArtifact(NamedTuple):
    """A folder of files to upload, with the artifact's alias and metadata."""

    folder: Path
    alias: str
    metadata: dict[str, Any]


def stage(checkpoint: traincore.Checkpoint, folder: Path, alias: str) -> StagedArtifact:
    """Hard-link the checkpoint's files into `folder`, so that rotation cannot delete them."""
    shutil.rmtree(folder, ignore_errors=True)
    if checkpoint.path.is_file():
        folder.mkdir(parents=True)
        _link(str(checkpoint.path), str(folder / checkpoint.path.name))
    else:
        shutil.copytree(checkpoint.path, folder, copy_function=_link)
    metadata = {
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "metrics": {**checkpoint.metrics},
    }
    return StagedArtifact(folder, alias, metadata)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every filesystem has hard links
        shutil.copyfile(source, target)
