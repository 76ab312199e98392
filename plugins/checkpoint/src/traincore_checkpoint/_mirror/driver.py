"""Calling an fsspec driver, which runs in a process of its own.

In ours, it would change the weights: botocore and aiohttp draw from Python's global generator, for
their retries among other things, and any other driver may. Apart, it also holds no lock when a
loader forks, leaves the GIL to training, and can be ended when it hangs.
"""

import re
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import traincore
from traincore import CheckpointError
from traincore_checkpoint._mirror.address import Address

PATIENCE = 60.0  # seconds for any call, besides the time for its bytes
_SLOWEST_RATE = 50_000  # bytes a second
_PROGRAM = Path(__file__).with_name("driver_process.py")
_QUERY = re.compile(r"(?<=\S)\?[^\s\"']+")  # a signed URL's is a credential


class DriverError(CheckpointError):
    """A call failed, and may work later."""


class DeniedError(DriverError):
    """The storage answered that it has no such bucket or folder, or that we may not use it."""


class MissingError(DriverError):
    """The storage answered that it has no such file."""


class Driver:
    """Paths are relative to the mirror. One thread at a time calls; any may `stop` or `close`."""

    def __init__(self, address: Address) -> None:
        self.url = address.url
        self._address = address
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._closed = False

    def names(self) -> list[str]:
        """What is at the top of the mirror. Empty only if the storage says so."""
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
            running, self._running = self._running, None
        if running is not None:
            running[0].kill()
            threading.Thread(target=running[0].wait, daemon=True).start()  # a dead mount holds it

    def close(self) -> None:
        self._closed = True
        self.stop()

    def _call(self, *request: object, size: int = 0) -> Any:
        patience = PATIENCE + size / _SLOWEST_RATE
        deadline = time.monotonic() + patience
        try:
            process, connection = self._start()
            connection.send(request)
            while not connection.poll(0.5):
                if process.poll() is not None:
                    raise EOFError
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no answer in {patience:.0f} seconds")
            outcome, value = connection.recv()
        except (OSError, EOFError) as error:
            self.stop()
            raise DriverError(str(error) or "the driver's process ended") from None
        if outcome == "done":
            return value
        kind = {"denied": DeniedError, "missing": MissingError}.get(outcome, DriverError)
        raise kind(traincore.redact(_QUERY.sub("", value)).rstrip("."))

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        with self._lock:
            if self._closed:
                raise DriverError("the run has ended")
            if self._running is None:
                ours, theirs = Pipe()
                with theirs:
                    # Without close_fds this is posix_spawn. The other way waits on a pipe, which
                    # a loader's worker that forks just now would hold open.
                    process = subprocess.Popen(
                        [sys.executable, "-P", str(_PROGRAM)],
                        stdin=theirs.fileno(),
                        close_fds=False,
                    )
                self._running = process, ours
                ours.send(sys.path)
                ours.send((self.url, self._address.filesystem, self._address.options))
            return self._running
