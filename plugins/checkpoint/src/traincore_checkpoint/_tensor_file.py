"""Writing one safetensors file.

The safetensors library can neither checksum as it writes nor write straight from a prepared
buffer. Direct I/O from that buffer skips the copy into the page cache, which would take CPU time
from training. docs/performance.md has the measurements.
"""

import errno
import fcntl
import json
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Self

import torch
import xxhash

from traincore import StateError
from traincore_checkpoint._background import start_thread
from traincore_checkpoint._manifest import FileChecksum
from traincore_checkpoint._non_finite import NonFiniteCounts

BLOCK = 4096
TREE_KEY = "traincore.tree"
MAX_HEADER = 100_000_000  # bytes; the safetensors library refuses a larger header
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_MIN_DIRECT_BYTES = 1 << 20
_WRITE_CHUNK = 64 << 20
_compact = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class TensorFile:
    """The contents of one safetensors file."""

    label: str
    """How an error names the file's contents."""
    tree: Any
    """The JSON tree that refers to the tensors by name."""
    tensors: Mapping[str, torch.Tensor]
    parameters: Mapping[str, tuple[str, torch.dtype]] = field(default_factory=dict)
    """For each tensor that is a parameter: its entry, and its dtype before it was encoded."""

    def in_file_order(self) -> Self:
        """The same file with its tensors sorted for writing.

        The widest elements come first, which aligns every tensor although the format allows no
        gaps. Parameters of one entry and dtype are adjacent, so that one call can scan them all.
        """
        groups: dict[object, list[str]] = {}
        for name, group in self.parameters.items():
            groups.setdefault(group, []).append(name)
        others = [name for name in self.tensors if name not in self.parameters]
        names = sorted(chain(*groups.values(), others), key=lambda n: -self.tensors[n].itemsize)
        return replace(self, tensors={name: self.tensors[name] for name in names})

    def header(self) -> bytes:
        # The JSON is built as text. A dict for each of many tensors would trigger a full garbage
        # collection, which stops training.
        metadata = {"format": "pt", TREE_KEY: _compact(self.tree)}
        fields, end = [f'"__metadata__":{_compact(metadata)}'], 0
        for name, tensor in self.tensors.items():
            start, end = end, end + tensor.nbytes
            dtype, shape = DTYPE_NAMES[tensor.dtype], ",".join(map(str, tensor.shape))
            place = f'"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{start},{end}]'
            fields.append(f"{_compact(name)}:{{{place}}}")
        text = f"{{{','.join(fields)}}}".encode()
        text = text.ljust(round_up(8 + len(text)) - 8)  # so that the tensors start on a block
        if len(text) > MAX_HEADER:
            raise StateError(
                f"{self.label} cannot be stored: besides its tensors it holds over "
                f"{MAX_HEADER:,} bytes of values. Keep bulk data in tensors or arrays."
            )
        return len(text).to_bytes(8, "little") + text


def round_up(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes. They are copied only if it is not contiguous or not on the CPU."""
    if not tensor.numel():
        return memoryview(b"")
    dense = tensor.cpu().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def write_live(file: TensorFile, non_finite: NonFiniteCounts, path: Path) -> FileChecksum:
    """Write the live tensors one at a time, and add their parameters to `non_finite`."""

    def parts() -> Iterator[bytes | memoryview]:
        yield file.header()
        for name, tensor in file.tensors.items():
            data = bytes_of(tensor)
            if name in file.parameters:
                non_finite.scan(*file.parameters[name], data)
            yield data

    return write_file(path, parts())


def write_file(path: Path, parts: Iterable[bytes | memoryview]) -> FileChecksum:
    digest, size = xxhash.xxh3_64(), 0
    with path.open("xb", buffering=0) as file:
        for part in parts:
            digest.update(part)
            _write_all(file.fileno(), memoryview(part))
            size += len(part)
        os.fsync(file.fileno())
    return FileChecksum(size, digest.hexdigest())


def write_staged(
    staged: TensorFile, body: memoryview, non_finite: NonFiniteCounts, path: Path
) -> FileChecksum:
    """Write a copied file, with direct I/O if possible, and add its parameters to `non_finite`.

    `body` holds the tensors back to back, and must start at a multiple of `BLOCK` in memory.
    """
    header = staged.header()
    if len(body) < _MIN_DIRECT_BYTES:
        _scan_parameters(staged, body, non_finite)
        return write_file(path, (header, body))

    def hash_and_scan() -> str:
        digest = xxhash.xxh3_64(header)
        digest.update(body)
        _scan_parameters(staged, body, non_finite)
        return digest.hexdigest()

    # This thread mostly waits for the disk, so a second one reads the same bytes meanwhile.
    thread, checksum = start_thread(hash_and_scan, "traincore-checksum")
    try:
        with path.open("xb", buffering=0) as file:
            aligned_header = mmap.mmap(-1, len(header))
            aligned_header.write(header)
            whole_blocks = len(body) // BLOCK * BLOCK
            _set_direct(file.fileno(), True)
            _write_all(file.fileno(), memoryview(aligned_header))
            _write_all(file.fileno(), body[:whole_blocks])
            _set_direct(file.fileno(), False)
            _write_all(file.fileno(), body[whole_blocks:])
            os.fsync(file.fileno())
    finally:
        thread.join()
    return FileChecksum(len(header) + len(body), checksum.result())


def _scan_parameters(file: TensorFile, body: memoryview, non_finite: NonFiniteCounts) -> None:
    """Scan each group at once, because every NumPy call must then wait for the GIL again."""
    end = 0
    for group, names in groupby(file.tensors if file.parameters else (), file.parameters.get):
        start, end = end, end + sum(file.tensors[name].nbytes for name in names)
        if group is not None:
            non_finite.scan(*group, body[start:end])


def _set_direct(descriptor: int, direct: bool) -> bool:
    """Turn direct I/O on or off, and return whether the setting changed."""
    flag, before = getattr(os, "O_DIRECT", 0), fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with suppress(OSError):  # this filesystem has no direct writes
        fcntl.fcntl(descriptor, fcntl.F_SETFL, before | flag if direct else before & ~flag)
    return before != fcntl.fcntl(descriptor, fcntl.F_GETFL)


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data[:_WRITE_CHUNK]) :]
        except OSError as error:
            # Some filesystems accept O_DIRECT, and then refuse to write with it.
            refused = error.errno in (errno.EINVAL, errno.EFAULT, errno.ENOTSUP)
            if not (refused and _set_direct(descriptor, False)):
                raise
