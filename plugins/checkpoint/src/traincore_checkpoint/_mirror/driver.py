"""Calling an fsspec driver, which runs in a child process.

In the training process a driver could change the weights: botocore and aiohttp draw from Python's
global random generator, for example when they retry.
"""

import re
import threading
from pathlib import Path
from typing import Any

from traincore import CheckpointError, ClientError, ClientProcess
from traincore_checkpoint._mirror.address import MirrorAddress

CALL_TIMEOUT = 60.0  # seconds for any call, besides the time to transfer its bytes
_SLOWEST_RATE = 50_000  # bytes a second
_STORAGE = f"{Path(__file__).with_name('storage.py')}:FsspecStorage"
_QUERY = re.compile(r"(?<=\S)\?[^\s\"']+")  # the query of a signed URL is a credential


class DriverError(CheckpointError):
    """A call failed, and may work later."""


class AccessDeniedError(DriverError):
    """The storage answered that it has no such bucket or folder, or that we may not use it."""


class MissingFileError(DriverError):
    """The storage answered that it has no such file."""


_ERROR_KINDS: dict[type[Exception] | None, type[DriverError]] = {
    PermissionError: AccessDeniedError,
    NotADirectoryError: AccessDeniedError,
    FileNotFoundError: MissingFileError,
}


class Driver:
    """File operations on the mirror, with paths relative to it.

    One thread at a time makes calls. Any thread may call `stop` or `close`.
    """

    def __init__(self, address: MirrorAddress) -> None:
        self.url = address.url
        self._address = address
        self._lock = threading.Lock()
        self._process: ClientProcess | None = None
        self._closed = False

    def names(self) -> list[str]:
        """The names at the top of the mirror. A failure to list raises, and is never empty."""
        return list(self._call("names"))

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file at any depth below a folder, by its path from there."""
        sizes: dict[str, int] = {}
        for name, size in self._call("entries", folder).items():
            if size is None:
                sizes |= {f"{name}/{n}": s for n, s in self.sizes(f"{folder}/{name}").items()}
            else:
                sizes[name] = size
        return sizes

    def read(self, path: str) -> bytes:
        return bytes(self._call("read", path))

    def write(self, path: str, data: bytes) -> None:
        """Replace a file in one step."""
        self._call("write", path, data, size=len(data))

    def download(self, path: str, file: Path, size: int) -> None:
        self._call("download", path, str(file), size=size)

    def upload(self, file: Path, path: str, size: int) -> None:
        self._call("upload", str(file), path, size=size)

    def delete(self, path: str) -> None:
        self._call("delete", path)

    def stop(self) -> None:
        """End the process, and with it any call. The next call starts another."""
        with self._lock:
            process, self._process = self._process, None
        if process is not None:
            process.kill()

    def close(self) -> None:
        self._closed = True
        self.stop()

    def _call(self, method: str, *arguments: object, size: int = 0) -> Any:
        timeout = CALL_TIMEOUT + size / _SLOWEST_RATE
        try:
            return self._running_process().call(method, *arguments, timeout=timeout)
        except OSError as error:
            raise DriverError(f"the driver's process cannot start: {error}") from None
        except ClientError as error:
            if error.builtin_type is None:  # the process has ended
                self.stop()
            kind = _ERROR_KINDS.get(error.builtin_type, DriverError)
            raise kind(_QUERY.sub("", str(error)).rstrip(".")) from None

    def _running_process(self) -> ClientProcess:
        with self._lock:
            if self._closed:
                raise DriverError("the run has ended")
            if self._process is None:
                address = self._address
                self._process = ClientProcess(
                    _STORAGE, self.url, address.filesystem, address.options
                )
            return self._process
