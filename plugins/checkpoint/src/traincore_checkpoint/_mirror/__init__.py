"""A copy of the run in object storage, from which a machine with an empty disk can resume.

Uploads and downloads copy in the same order: `run.json`, the history, then the checkpoints, each
with its manifest last. So if a copy is cut short, every checkpoint that has a manifest also has its
history, and every file comes from an attempt that `run.json` lists.
"""

from pathlib import Path

import traincore
from traincore import CheckpointError, ConfigError
from traincore_checkpoint._directory import CheckpointDirectory
from traincore_checkpoint._mirror.address import parse_address
from traincore_checkpoint._mirror.contents import MirrorContents
from traincore_checkpoint._mirror.download import download
from traincore_checkpoint._mirror.driver import AccessDeniedError, Driver, DriverError
from traincore_checkpoint._mirror.upload import Uploader
from traincore_checkpoint._mirror.upload_thread import UploadThread


class Mirror:
    """The mirror of one attempt: a download before it starts, and uploads while it runs."""

    def __init__(self, url: str, monitor: str | None = None) -> None:
        self._address = parse_address(url)
        self._driver = Driver(self._address)
        self._remote = MirrorContents(self._driver)
        self._remote.monitors.update(filter(None, [monitor]))

    def fetch(self, run_folder: Path) -> None:
        """Download whatever the run needs that the mirror has and the folder lacks."""
        self._address.check_outside(run_folder)
        try:
            if self._holds_a_run(CheckpointDirectory(run_folder)):
                download(self._remote, run_folder)
        except BaseException:
            self._driver.stop()
            raise

    def start(self, run_folder: Path, last_restart: int) -> None:
        """Begin to upload in the background. The run must hold its folder's lock."""
        self._remote.note_restart(last_restart)
        self._upload_thread = UploadThread(Uploader(self._remote, run_folder), self._driver)

    def notify(self) -> None:
        """Tell the upload thread that a checkpoint was committed."""
        self._upload_thread.notify()

    def close(self, timeout: float) -> None:
        self._upload_thread.close(timeout)

    def _holds_a_run(self, directory: CheckpointDirectory) -> bool:
        """List the mirror. False if it is empty, or unreachable while the folder can do without."""
        self._remote.note_restart(directory.last_restart())
        self._remote.note_rewinds(directory.rewinds())
        self._remote.monitors.update(*(each.monitors for each in directory.manifests()))
        try:
            self._remote.refresh()
        except AccessDeniedError as error:
            raise ConfigError(
                f"Cannot use the mirror {self._address.url}: {error}. "
                "Check the credentials, and that the bucket or parent folder exists."
            ) from None
        except DriverError as error:
            folder = directory.run_folder
            problem = f"the mirror {self._address.url} cannot be reached ({error})"
            if not directory.manifests():
                raise CheckpointError(
                    f"{folder} has no checkpoint and {problem}, so there is no telling where "
                    "the run should start. Start again when it can, or drop the option 'mirror'."
                ) from None
            traincore.warn(f"{problem}. Going on from {folder}, which may be behind it.")
            return False
        return bool(self._remote.identity.ids)
