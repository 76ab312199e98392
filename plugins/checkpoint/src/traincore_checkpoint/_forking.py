"""Copying a checkpoint into the folder of a new run."""

import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from traincore_checkpoint._directory import CheckpointDirectory
from traincore_checkpoint._manifest import FileChecksum
from traincore_checkpoint._reading import OpenCheckpoint, verify_file


def copy_checkpoint(source: Path, run_folder: Path, run_id: str) -> None:
    """The files are copied and not linked, so that damage to one run's never reaches the other."""
    with OpenCheckpoint(source) as checkpoint:
        manifest = replace(checkpoint.manifest, run_id=run_id, last_restart=0, last_rewind=0)
        writers = {name: partial(_copy_file, checkpoint, name) for name in manifest.files}
        CheckpointDirectory(run_folder).commit(manifest.name, writers, lambda _: manifest)


def _copy_file(checkpoint: OpenCheckpoint, name: str, target: Path) -> FileChecksum:
    shutil.copyfile(checkpoint.readable_path(name), target)
    with target.open("rb") as written:
        os.fsync(written.fileno())
    verify_file(target, expected := checkpoint.manifest.files[name], checkpoint.path / name)
    return expected
