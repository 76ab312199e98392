"""Updating the mirror after a command, such as a rewind, has changed a run that is not live.

A command is not told the script's options, so each start leaves the mirror's URL in the folder.
"""

import json
from contextlib import closing, suppress
from pathlib import Path

import traincore
from traincore import TraincoreError
from traincore_checkpoint._directory import CheckpointDirectory
from traincore_checkpoint._mirror.address import parse_address
from traincore_checkpoint._mirror.contents import MirrorContents
from traincore_checkpoint._mirror.driver import Driver
from traincore_checkpoint._mirror.upload import Uploader

_FILE = ".mirror"


def note_mirror(run_folder: Path, url: str | None) -> None:
    if url is None:
        (run_folder / _FILE).unlink(missing_ok=True)
    elif url != mirror_of(run_folder):
        fields = {"url": url, "folder": str(run_folder.resolve())}
        traincore.write_atomically(run_folder / _FILE, json.dumps(fields).encode())


def mirror_of(run_folder: Path) -> str | None:
    """That of the last start. A copy of the folder has none, or it would change the original's."""
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        fields = json.loads((run_folder / _FILE).read_bytes())
        if fields["folder"] == str(run_folder.resolve()):
            return str(fields["url"])
    return None


def publish(run_folder: Path) -> None:
    """The folder must be locked. A failure is a warning, because the next start catches up."""
    if (url := mirror_of(run_folder)) is None:
        return
    try:
        with closing(Driver(parse_address(url))) as driver:
            remote, directory = MirrorContents(driver), CheckpointDirectory(run_folder)
            remote.note_restart(directory.last_restart())
            remote.note_rewinds(directory.rewinds())
            remote.monitors.update(*(each.monitors for each in directory.manifests()))
            Uploader(remote, run_folder).finish()
    except (TraincoreError, OSError) as error:
        traincore.warn(
            f"the mirror does not have this change yet: {str(error).rstrip('.')}. "
            "The next start on this disk uploads it."
        )
