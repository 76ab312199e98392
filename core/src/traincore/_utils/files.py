"""Writing files so that a kill or a power cut leaves the old contents or the new."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# How FUSE mounts, SMB shares and the like say that they do not open or sync a folder.
_CANNOT_SYNC = frozenset(
    {
        errno.EACCES,
        errno.EBADF,
        errno.EINVAL,
        errno.EISDIR,
        errno.ENOSYS,
        errno.ENOTSUP,
        errno.EPERM,
    }
)


def sync_folder(folder: Path) -> None:
    """Make the creations and renames in a folder durable, where its filesystem can."""
    try:
        _fsync(folder)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


@contextmanager
def replace_atomically(
    path: Path, *, durable: bool = True, partial_name: str | None = None
) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` in one step when the block ends.

    Close the file inside the block. If the block raises, `path` stays as it was. With
    `durable=False` the new file survives a kill, but not a power cut. The temporary file is
    `.NAME.partial` in the same folder; give `partial_name` if a reader would pick that one up.
    """
    partial = path.with_name(partial_name or f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # a killed writer may have left one
        yield partial
        if durable:
            _fsync(partial)
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
    if durable:
        sync_folder(path.parent)


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replace a file in one step. With `durable=False` it survives a kill, but not a power cut."""
    with replace_atomically(path, durable=durable) as partial:
        partial.write_bytes(data)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
