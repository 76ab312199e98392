"""The object that `Driver` calls in its child process.

This file is loaded by path and imports nothing of traincore, so that the process starts quickly.
"""

import os
import posixpath
from contextlib import suppress
from typing import Any


class FsspecStorage:
    """File operations on a mirror, through its fsspec driver.

    It lists with `ls`, because `exists`, `find` and `walk` report some failures as "not there".
    """

    def __init__(self, url: str, filesystem: type, options: dict[str, Any]) -> None:
        import fsspec  # type: ignore[import-untyped, unused-ignore]

        fsspec.register_implementation(url.partition("://")[0], filesystem, clobber=True)
        self._fs, self._root = fsspec.url_to_fs(url, **options)
        # An absolute path means a filesystem with real folders. Unlike an object store, it shows a
        # file while that is being written.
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
        parent = posixpath.dirname(self._root) if self._has_folders else self._root.split("/")[0]
        try:
            with suppress(PermissionError):  # the credentials may cover only the mirror itself
                self._fs.info(parent)
        except FileNotFoundError:
            raise PermissionError(f"{parent} does not exist") from None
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
        target = self._with_parent_made(path)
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
        self._fs.put_file(file, target := self._with_parent_made(path))
        self._sync(target)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(path))
        with suppress(OSError):  # removing empty parents stops at the first that is not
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

    def _with_parent_made(self, path: str) -> str:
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
