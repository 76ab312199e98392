"""Hard links between checkpoints."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from traincore_checkpoint._directory import CheckpointDirectory
from traincore_checkpoint._manifest import FileChecksum


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # such as too many links, or a source on another disk
        shutil.copyfile(source, target)
        sync_file(target)


def link_into_checkpoints(directory: CheckpointDirectory, whole: Path, sums: FileChecksum) -> None:
    """Give a file to each checkpoint that expects these very bytes, as its own may be damaged."""
    for manifest in CheckpointDirectory(directory.run_folder).manifests():  # not on its thread
        folder = directory.path / manifest.name
        if manifest.files.get(whole.name) == sums and not folder.is_symlink():
            with suppress(OSError):  # such as a folder that the user made read-only
                (link := folder / f".{whole.name}").unlink(missing_ok=True)
                os.link(whole, link)
                link.replace(folder / whole.name)


def has_hard_links(folder: Path, rank: int) -> bool:
    probe, link = folder / f".probe-{rank}", folder / f".link-{rank}"
    probe.touch()
    try:
        os.link(probe, link)
    except OSError:
        return False
    finally:
        probe.unlink(missing_ok=True)
        link.unlink(missing_ok=True)
    return True


def sync_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
