"""Writing one safetensors file.

The library's own writer cannot checksum as it writes, nor write straight from a prepared buffer.
Direct writes from one skip the copy into the page cache, whose CPU time training would lose; see
docs/performance.md. The library does all the reading.
"""

import errno
import fcntl
import json
import mmap
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
import xxhash

from traincore import StateError
from traincore_checkpoint._manifest import FileSum

BLOCK = 4096
TREE_KEY = "traincore.tree"
MAX_HEADER = 100_000_000  # the library reads no larger one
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
_WORTH_DIRECT = 1 << 20
_WRITE_CHUNK = 64 << 20
_compact = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class TensorFile:
    """What one file holds."""

    label: str
    """Names it in an error."""
    tree: Any
    tensors: Mapping[str, torch.Tensor]

    def in_file_order(self) -> Self:
        """Widest elements first: the format allows no gaps, and this keeps each one aligned."""
        names = sorted(self.tensors, key=lambda name: -self.tensors[name].itemsize)
        return replace(self, tensors={name: self.tensors[name] for name in names})

    def header(self) -> bytes:
        # As text at once: a dict for each of 10,000 tensors set off a full garbage collection.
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


def write_live(file: TensorFile, path: Path) -> FileSum:
    return write_file(path, chain([file.header()], _bytes_of(file.tensors.values())))


def _bytes_of(tensors: Iterable[torch.Tensor]) -> Iterator[memoryview]:
    """Each tensor's bytes, copying one at a time and only where it must."""
    for tensor in tensors:
        if tensor.numel():
            dense = tensor.cpu().contiguous()
            yield dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def write_file(path: Path, parts: Iterable[bytes | memoryview]) -> FileSum:
    digest, size = xxhash.xxh3_64(), 0
    with path.open("xb", buffering=0) as file:
        for part in parts:
            digest.update(part)
            _write_all(file.fileno(), memoryview(part))
            size += len(part)
        os.fsync(file.fileno())
    return FileSum(size, digest.hexdigest())


def write_staged(staged: TensorFile, body: memoryview, path: Path) -> FileSum:
    """Write past the page cache where the filesystem can. `body` must start on a block."""
    header = staged.header()
    if len(body) < _WORTH_DIRECT:
        return write_file(path, (header, body))
    digest = xxhash.xxh3_64(header)
    summing = threading.Thread(target=digest.update, args=(body,), daemon=True)
    summing.start()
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
        summing.join()
    return FileSum(len(header) + len(body), digest.hexdigest())


def _set_direct(descriptor: int, direct: bool) -> bool:
    """Returns whether that changed anything."""
    flag, before = getattr(os, "O_DIRECT", 0), fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with suppress(OSError):  # this filesystem has no direct writes
        fcntl.fcntl(descriptor, fcntl.F_SETFL, before | flag if direct else before & ~flag)
    return before != fcntl.fcntl(descriptor, fcntl.F_GETFL)


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data[:_WRITE_CHUNK]) :]
        except OSError as error:
            # Some filesystems take the flag and then refuse the write, or the memory.
            refused = error.errno in (errno.EINVAL, errno.EFAULT, errno.ENOTSUP)
            if not (refused and _set_direct(descriptor, False)):
                raise
