"""A copy of the run in object storage."""

from pathlib import Path

from traincore import ConfigError
from traincore_checkpoint._retention import Policy


class Mirror:
    def __init__(self, url: str) -> None:
        raise ConfigError("mirror= is not available in this version.")

    def fetch(self, run_folder: Path) -> None: ...

    def start(self, run_folder: Path, policy: Policy) -> None: ...

    def notify(self) -> None: ...

    def close(self, timeout: float) -> None: ...
