"""The object that `Driver` calls in its child process.

This file is loaded by path and imports nothing of traincore, so that the process starts quickly.
"""

import os
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any

# The classes with which SDKs say that credentials are missing or wrong. Few are installed.
_CREDENTIAL_ERRORS = {
    *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"),  # botocore
    *("SSOTokenLoadError", "TokenRetrievalError", "UnauthorizedSSOTokenError"),
    "DefaultCredentialsError",  # google-auth
    "ClientAuthenticationError",  # azure-core
    "AuthenticationException",  # paramiko
}
# These say it only in words: gcsfs for a 403, adlfs for no credentials, and FTP for a login.
_CREDENTIAL_MESSAGES = ("Forbidden: ", "Must provide either a connection_string", "530 ")


@contextmanager
def _refusal_as_permission_error() -> Iterator[None]:
    """Drivers have no common error for it, and some even raise `FileNotFoundError` from one."""
    try:
        yield
    except Exception as error:
        for each in filter(None, (error, error.__cause__)):
            if not isinstance(error, PermissionError) and _is_refusal(each):
                raise PermissionError(f"{type(each).__name__}: {each}") from None
        raise


def _is_refusal(error: BaseException) -> bool:
    statuses = [
        getattr(holder, name, None)
        for holder in (error, getattr(error, "response", None))
        for name in ("status", "status_code", "code")
    ]
    return (
        any(status in (401, 403) for status in statuses)
        or any(kind.__name__ in _CREDENTIAL_ERRORS for kind in type(error).__mro__)
        or str(error).startswith(_CREDENTIAL_MESSAGES)
    )


class FsspecStorage:
    """File operations on a mirror, through its fsspec driver.

    It lists with `ls`, because `exists`, `find` and `walk` report some failures as "not there".
    """

    @_refusal_as_permission_error()
    def __init__(self, url: str, filesystem: type, options: dict[str, Any]) -> None:
        import fsspec  # type: ignore[import-untyped, unused-ignore]

        fsspec.register_implementation(url.partition("://")[0], filesystem, clobber=True)
        self._fs, self._root = fsspec.url_to_fs(url, **options)
        # An absolute path means a filesystem with real folders. Unlike an object store, it shows a
        # file while that is being written.
        self._has_folders = self._root.startswith("/")
        self._uploader = ThreadPoolExecutor(1)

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
            # The credentials may cover only the mirror itself.
            with suppress(PermissionError), _refusal_as_permission_error():
                self._fs.info(parent)
        except FileNotFoundError:
            raise PermissionError(f"{parent} does not exist") from None
        return []

    def entries(self, folder: str) -> dict[str, int | None]:
        try:
            return self._entries(self._path(folder))
        except FileNotFoundError:
            return {}

    @_refusal_as_permission_error()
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

    @_refusal_as_permission_error()
    def download(self, path: str, file: str) -> None:
        self._fs.get_file(self._path(path), file)

    def upload(self, file: str, path: str) -> None:
        self._fs.put_file(file, target := self._with_parent_made(path))
        self._sync(target)

    def has_multipart_uploads(self) -> bool:
        return hasattr(self._fs, "abort_mpu")

    def start_upload(self, file: str, path: str) -> None:
        """Upload on another thread, so that this one can be asked to abort it."""
        self._upload = self._uploader.submit(self.upload, file, path)

    def has_uploaded(self, timeout: float) -> bool:
        if is_done := bool(wait([self._upload], timeout).done):
            self._upload.result()
        return is_done

    def abort_upload(self, path: str) -> None:
        """S3 keeps and bills the parts of an unfinished upload, and no listing shows them."""
        bucket, key, _ = self._fs.split_path(self._path(path))
        listed = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key)
        for upload in listed.get("Uploads", ()):
            if upload["Key"] == key:
                self._fs.abort_mpu(bucket, key, upload["UploadId"])

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(path))
        with suppress(OSError):  # removing empty parents stops at the first that is not
            while self._has_folders and (path := posixpath.dirname(path)):
                self._fs.rmdir(self._path(path))

    def _path(self, path: str) -> str:
        return f"{self._root}/{path}"

    @_refusal_as_permission_error()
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
