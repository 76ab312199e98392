"""Calling an fsspec driver, which runs in a child process.

In the training process a driver could change the weights: botocore and aiohttp draw from Python's
global random generator, for example when they retry.
"""

import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from traincore import CheckpointError, ClientError, ClientProcess
from traincore_checkpoint._mirror.address import MirrorAddress

CALL_TIMEOUT = 60.0  # seconds for any call, besides the time to transfer its bytes
_SLOWEST_RATE = 50_000  # bytes a second
_SMALLEST_PART = 5 * 2**20  # bytes; S3 takes no smaller file in parts
_POLL_INTERVAL = 0.1
_TIME_TO_ABORT = 2.0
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
        self._multipart_path: str | None = None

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
        if size < _SMALLEST_PART or not self._call("has_multipart_uploads"):
            self._call("upload", str(file), path, size=size)
            return
        # In short calls, between which `close` can abort it.
        self._multipart_path, started = path, time.monotonic()
        self._call("start_upload", str(file), path)
        while not self._call("has_uploaded", _POLL_INTERVAL):
            if time.monotonic() - started > (timeout := _timeout_for(size)):
                self._abort_upload()
                self.stop()
                raise DriverError(f"no answer in {timeout:.0f} seconds")
        self._multipart_path = None

    def delete(self, path: str) -> None:
        self._call("delete", path)

    def stop(self) -> None:
        """End the process, and with it any call. The next call starts another."""
        with self._lock:
            process, self._process, self._multipart_path = self._process, None, None
        if process is not None:
            process.kill()

    def close(self) -> None:
        self._closed = True
        try:
            self._abort_upload()
        finally:
            self.stop()

    def _abort_upload(self) -> None:
        process, path = self._process, self._multipart_path
        if process is not None and path is not None:
            # A call's own timeout would not count the wait for its turn.
            timer = threading.Timer(_TIME_TO_ABORT, process.kill)
            timer.start()
            with suppress(ClientError):  # the storage is down, or does not allow it
                process.call("abort_upload", path)
            timer.cancel()

    def _call(self, method: str, *arguments: object, size: int = 0) -> Any:
        try:
            return self._running_process().call(method, *arguments, timeout=_timeout_for(size))
        except OSError as error:
            raise DriverError(f"the driver's process cannot start: {error}") from None
        except ClientError as error:
            kind = _ERROR_KINDS.get(error.builtin_type, DriverError)
            if kind is not MissingFileError:
                self.stop()  # a driver reads its credentials once, and they may have been renewed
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


def _timeout_for(size: int) -> float:
    return CALL_TIMEOUT + size / _SLOWEST_RATE
