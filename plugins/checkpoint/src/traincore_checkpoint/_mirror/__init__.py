"""A copy of the run in object storage, from which a machine with an empty disk can resume.

Both ways, things are copied in one order: `run.json`, the history, then checkpoints, each with its
manifest last. So wherever a copy is cut short, a checkpoint that counts has its history, and every
file there is from an attempt that `run.json` lists.
"""

from pathlib import Path

import traincore
from traincore import CheckpointError, ConfigError
from traincore_checkpoint._mirror.address import parse_address
from traincore_checkpoint._mirror.courier import Courier
from traincore_checkpoint._mirror.download import download
from traincore_checkpoint._mirror.driver import DeniedError, Driver, DriverError
from traincore_checkpoint._mirror.remote import Remote
from traincore_checkpoint._mirror.upload import Uploader
from traincore_checkpoint._shelf import Shelf


class Mirror:
    def __init__(self, url: str) -> None:
        self._address = parse_address(url)
        self._driver = Driver(self._address)
        self._remote = Remote(self._driver)

    def fetch(self, run_folder: Path) -> None:
        """Bring in whatever the mirror has that the run needs and its folder lacks."""
        self._address.check_apart_from(run_folder)
        try:
            if self._survey(run_folder):
                download(self._remote, run_folder)
        except BaseException:
            self._driver.stop()
            raise

    def start(self, run_folder: Path) -> None:
        """Begin to upload in the background, now that the run holds its folder's lock."""
        self._courier = Courier(Uploader(self._remote, run_folder), self._driver)

    def notify(self) -> None:
        """A checkpoint was committed."""
        self._courier.notify()

    def close(self, timeout: float) -> None:
        self._courier.close(timeout)

    def _survey(self, run_folder: Path) -> bool:
        """Whether the mirror is known to hold a run."""
        try:
            self._remote.survey()
        except DeniedError as error:
            raise ConfigError(
                f"Cannot use the mirror {self._address.url}: {error}. "
                "Check the credentials, and that the bucket or parent folder exists."
            ) from None
        except DriverError as error:
            problem = f"the mirror {self._address.url} cannot be reached ({error})"
            if not Shelf(run_folder).manifests():
                raise CheckpointError(
                    f"{run_folder} has no checkpoint and {problem}, so there is no telling where "
                    "the run should start. Start again when it can, or drop the option 'mirror'."
                ) from None
            traincore.warn(f"{problem}. Going on from {run_folder}, which may be behind it.")
            return False
        return bool(self._remote.identity.ids)
