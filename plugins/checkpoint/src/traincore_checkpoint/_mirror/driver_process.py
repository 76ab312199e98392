"""The program that `Driver` starts: it answers calls on its standard input until its parent ends.

It imports nothing of ours, so that it starts quickly.
"""

import os
import posixpath
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class Storage:
    """Uses `ls`, never `exists`, `find` or `walk`, which report some failures as "not there"."""

    def __init__(self, url: str, filesystem: type, options: dict[str, Any]) -> None:
        import fsspec  # type: ignore[import-untyped, unused-ignore]

        fsspec.register_implementation(url.partition("://")[0], filesystem, clobber=True)
        self._fs, self._root = fsspec.url_to_fs(url, **options)
        # Unlike an object store, such a filesystem also shows a file while it is being written.
        self._has_folders = self._root.startswith("/")

    def names(self) -> list[str]:
        try:
            names = list(self._entries(self._root))
            if self._has_folders and self._fs.isfile(self._root):
                raise NotADirectoryError(f"{self._root} is a file")
            return names
        except FileNotFoundError:
            pass
        # A misspelt bucket or an absent mount is not an empty mirror.
        home = posixpath.dirname(self._root) if self._has_folders else self._root.split("/")[0]
        try:
            with suppress(PermissionError):  # our rights may begin below it
                self._fs.info(home)
        except FileNotFoundError:
            raise PermissionError(f"{home} does not exist") from None
        return []

    def entries(self, folder: str) -> dict[str, int | None]:
        try:
            return self._entries(self._path(folder))
        except FileNotFoundError:
            return {}

    def read(self, path: str) -> bytes:
        self._fs.invalidate_cache()
        return bytes(self._fs.cat_file(self._path(path)))

    def write(self, path: str, data: bytes) -> None:
        target = self._make_way(path)
        if self._has_folders:
            partial = "{}/.{}.partial".format(*posixpath.split(target))
            self._fs.pipe_file(partial, data)
            self._sync(partial)
            self._fs.mv(partial, target)
            self._sync(posixpath.dirname(target))
        else:
            self._fs.pipe_file(target, data)

    def download(self, path: str, file: str) -> None:
        self._fs.get_file(self._path(path), file)

    def upload(self, file: str, path: str) -> None:
        self._fs.put_file(file, target := self._make_way(path))
        self._sync(target)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(path))
        with suppress(OSError):  # at the first folder that is not empty
            while self._has_folders and (path := posixpath.dirname(path)):
                self._fs.rmdir(self._path(path))

    def _path(self, path: str) -> str:
        return f"{self._root}/{path}"

    def _entries(self, folder: str) -> dict[str, int | None]:
        """The size of each file, and None for each folder."""
        self._fs.invalidate_cache()
        return {
            posixpath.basename(path): None if entry["type"] == "directory" else entry["size"]
            for entry in self._fs.ls(folder, detail=True)
            if (path := entry["name"].rstrip("/")) != folder
        }

    def _make_way(self, path: str) -> str:
        if self._has_folders:  # in an object store this would make a bucket
            self._fs.makedirs(posixpath.dirname(self._path(path)), exist_ok=True)
        return self._path(path)

    def _sync(self, path: str) -> None:
        if getattr(self._fs, "local_file", False):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError:
                if not self._fs.isdir(path):  # not every filesystem can sync a folder
                    raise
            finally:
                os.close(descriptor)


def serve(connection: Connection) -> None:
    sys.path[:] = connection.recv()
    address, storage = connection.recv(), None
    while True:
        method, *arguments = connection.recv()
        try:
            storage = storage or Storage(*address)
            answer = "done", getattr(storage, method)(*arguments)
        except (PermissionError, NotADirectoryError) as error:
            answer = "denied", str(error)
        except FileNotFoundError as error:
            answer = "missing", f"not found: {error}"
        except Exception as error:
            answer = "failed", f"{type(error).__name__}: {error}"
        connection.send(answer)


def _end_with(parent: int) -> None:
    # The connection cannot tell: we may be in a call, and forked workers hold its other end.
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(0)


if __name__ == "__main__":
    # Schedulers and terminals signal every process, and the last checkpoint is still to come.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(sys.stdin.fileno()))
    os._exit(0)
