"""Opening and verifying a checkpoint's files, while a live run may rotate them away."""

import errno
import os
import stat
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Self

import xxhash

from traincore import CheckpointError, DamagedCheckpointError
from traincore_checkpoint._manifest import (
    MANIFEST_FILE,
    MAX_SIZE,
    FileChecksum,
    Manifest,
    parse_manifest,
)

_READ_CHUNK = 1 << 20
_MAX_OPEN_FILES = 256  # a process may be limited to 1,024, and each rank adds a file of shards
_DAMAGE_ERRNOS = (errno.ENOENT, errno.EIO, errno.EISDIR, errno.ENOTDIR, errno.EBADMSG)


class CheckpointGoneError(DamagedCheckpointError):
    """The checkpoint was deleted or moved after it was listed. The caller should list again."""


class OpenCheckpoint:
    """A checkpoint whose files are held open, so that they stay readable if it is deleted.

    Only opening them can lose the race with rotation, and that is quick however large they are.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self._descriptors: dict[str, int] = {}
        with ExitStack() as stack:
            for name in islice(self.manifest.files, _MAX_OPEN_FILES):
                with _reading(path / name):
                    # Without the flag, opening a named pipe would block.
                    descriptor = os.open(path / name, os.O_RDONLY | os.O_NONBLOCK)
                stack.callback(os.close, descriptor)
                self._descriptors[name] = descriptor
            self._open_files = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()

    def keep_open(self) -> None:
        """Hold the files until this object is freed, for tensors that are read later."""
        weakref.finalize(self, self._open_files.pop_all().close)

    def readable_path(self, name: str) -> Path:
        """A path to one of the files, for a library that takes no descriptor."""
        descriptor = self._descriptors.get(name)
        return self.path / name if descriptor is None else Path(f"/dev/fd/{descriptor}")

    def verify(self, names: Iterable[str]) -> None:
        """Raise `DamagedCheckpointError` unless these files have the manifest's checksums."""

        def verify_one(name: str) -> None:
            verify_file(self.readable_path(name), self.manifest.files[name], self.path / name)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(verify_one, names))


def read_manifest(checkpoint: Path) -> Manifest:
    path = checkpoint / MANIFEST_FILE
    with _reading(path), path.open("rb") as file:
        data = file.read(MAX_SIZE + 1)
    return parse_manifest(data, path)


def verify(path: Path) -> Manifest:
    """Raise `DamagedCheckpointError` unless every file of the checkpoint is whole."""
    with OpenCheckpoint(path) as checkpoint:
        checkpoint.verify(checkpoint.manifest.files)
    return checkpoint.manifest


def verify_file(path: Path, expected: FileChecksum, shown_as: Path | None = None) -> None:
    shown = shown_as or path
    digest, chunk = xxhash.xxh3_64(), memoryview(bytearray(_READ_CHUNK))
    with _reading(shown):
        status = path.stat()
        if status.st_size != expected.size or not stat.S_ISREG(status.st_mode):
            raise DamagedCheckpointError(
                f"{shown} is damaged: it has {status.st_size:,} bytes, not {expected.size:,}."
            )
        # The file is read and not mapped, so that a bad disk block is an error and not a SIGBUS.
        with path.open("rb", buffering=0) as file:
            file.seek(0)  # on macOS, /dev/fd shares its offset with the descriptor
            while count := file.readinto(chunk):
                digest.update(chunk[:count])
    if digest.hexdigest() != expected.xxh3_64:
        raise DamagedCheckpointError(f"{shown} is damaged: its checksum is wrong.")


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Turn a failure to read a checkpoint's file into the error that says what it means."""
    try:
        yield
    except OSError as error:
        # Rotation renames a checkpoint's folder before it deletes any file in it.
        if error.errno in (errno.ENOENT, errno.ESTALE) and not os.path.lexists(file.parent):
            raise CheckpointGoneError(
                f"{file.parent} no longer exists. A live run may have rotated it away."
            ) from error
        if error.errno in _DAMAGE_ERRNOS:
            raise DamagedCheckpointError(f"{file} is damaged: {error.strerror}.") from error
        raise CheckpointError(
            f"Cannot read {file}: {error.strerror}. Mend that and start again."
        ) from error
