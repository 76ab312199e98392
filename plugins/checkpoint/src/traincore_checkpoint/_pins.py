"""Pinning a checkpoint, so that nothing deletes it. It takes no lock, so the run may be live.

A pin is a file inside the checkpoint's folder. A deletion renames the folder, and undoes that if it
then finds a pin. So a pin that is still in its place after it was made will stay.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import traincore
from traincore import Checkpoint, CheckpointError, ConfigError
from traincore_checkpoint._directory import CHECKPOINTS_FOLDER, PIN_FILE, CheckpointDirectory
from traincore_checkpoint._mirror.publishing import mirror_of, publish

_TIME_TO_UNDO = 2.0  # seconds


def pin(folder: str | os.PathLike[str], step: int) -> Checkpoint:
    """Keep a run's checkpoint of this step until it is unpinned, and return it."""
    directory, found = _at_step(folder, step)
    marker = found[-1].path / PIN_FILE
    try:
        with suppress(FileNotFoundError):
            marker.touch()
            traincore.sync_folder(marker.parent)
    except OSError as error:
        raise CheckpointError(f"Cannot pin {marker.parent}: {error.strerror}.") from error
    deadline = time.monotonic() + _TIME_TO_UNDO
    while not marker.exists():
        if time.monotonic() > deadline:
            raise CheckpointError(f"The run has just rotated {marker.parent} away. Pin another.")
        time.sleep(0.01)
    _publish_unless_live(directory.run_folder)
    return next(each for each in _at_step(folder, step)[1] if each.path == marker.parent)


def unpin(folder: str | os.PathLike[str], step: int) -> bool:
    """Leave a run's checkpoint of this step to the `keep_` options. Returns if it was pinned."""
    directory, found = _at_step(folder, step)
    pinned = directory.pinned(each.path.name for each in found)
    for name in pinned:
        try:
            (directory.path / name / PIN_FILE).unlink(missing_ok=True)
        except OSError as error:
            raise CheckpointError(f"Cannot unpin {name}: {error.strerror}.") from error
    _publish_unless_live(directory.run_folder)
    return bool(pinned)


def _at_step(
    folder: str | os.PathLike[str], step: int
) -> tuple[CheckpointDirectory, list[Checkpoint]]:
    path = Path(folder).expanduser()
    if not (path / CHECKPOINTS_FOLDER).is_dir():
        traincore.read_run(path)  # raises if this is no run's folder
    directory = CheckpointDirectory(path)
    listed = directory.describe({name: each for name, each in directory.listing().items() if each})
    if not (found := [each for each in listed if each.step == step]):
        steps = ", ".join(map(str, sorted({each.step for each in listed}))) or "none"
        raise ConfigError(f"No checkpoint of {path} is at step {step!r}. The steps are {steps}.")
    return directory, found


def _publish_unless_live(folder: Path) -> None:
    """A live run takes the pins to its mirror with its next checkpoint."""
    with suppress(ConfigError):
        if mirror_of(folder) and traincore.read_run(folder).status != "running":
            with traincore.lock_run(folder, brief=True):
                publish(folder)
