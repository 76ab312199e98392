"""Finding out before training whether a checkpoint could be committed, which takes a rename."""

import shutil
from pathlib import Path

from traincore import ConfigError


def check_folders_can_be_renamed(parent: Path) -> None:
    """Raises `ConfigError` if they cannot. The run must hold its folder's lock."""
    trial = parent / ".rename-check"
    shutil.rmtree(trial, ignore_errors=True)  # a kill may have left it
    try:
        (trial / "before").mkdir(parents=True)
        (trial / "before" / "file").touch()  # some mounts rename only an empty folder
        (trial / "before").rename(trial / "after")
    except OSError as error:
        raise ConfigError(
            f"Cannot make and rename a folder in {parent} ({error.strerror}), so no checkpoint "
            "could be saved there. If that is a mounted bucket, put the run on a disk, and name "
            "the bucket in the option 'mirror' of plugin 'checkpoint'."
        ) from error
    finally:
        shutil.rmtree(trial, ignore_errors=True)
