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
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, groupby
from json.encoder import encode_basestring_ascii
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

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


class TensorGroup(NamedTuple):
    """Tensors that are alike, and adjacent in a file, so that one call can copy them all."""

    dtype: torch.dtype
    shape: torch.Size
    device_index: int
    parameter: tuple[str, torch.dtype] | None
    """Their value in `TensorFile.parameters`."""
    names: list[str]

    @property
    def bytes_each(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.bytes_each * len(self.names)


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

    def layout(self) -> "FileLayout":
        """The tensors' order in the file.

        The widest elements come first, which aligns every tensor although the format allows no
        gaps. Parameters of one entry and dtype are adjacent, so that one call can scan them all.
        """
        tensors = self.tensors.values()
        kinds = zip(
            map(attrgetter("dtype"), tensors),
            map(attrgetter("shape"), tensors),
            map(torch.Tensor.get_device, tensors),
            map(self.parameters.get, self.tensors),
            strict=True,
        )
        names: defaultdict[tuple[Any, Any, Any, Any], list[str]] = defaultdict(list)
        for kind, name in zip(kinds, self.tensors, strict=True):
            names[kind].append(name)
        groups = [TensorGroup(*kind, alike) for kind, alike in names.items()]
        groups.sort(key=lambda group: (-group.dtype.itemsize, str(group.parameter)))
        return FileLayout(self.label, self.tree, groups)


@dataclass(frozen=True)
class FileLayout:
    """All of a `TensorFile` but its tensors' values. It refers to nothing that is live."""

    label: str
    tree: Any
    groups: list[TensorGroup]

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self.groups)

    def header(self) -> bytes:
        # The JSON is built as text. A dict for each of many tensors would trigger a full garbage
        # collection, which stops training.
        metadata = {"format": "pt", TREE_KEY: _compact(self.tree)}
        fields, start = [f'"__metadata__":{_compact(metadata)}'], 0
        for group in self.groups:
            shape, size = ",".join(map(str, group.shape)), group.bytes_each
            kind = f'"dtype":"{DTYPE_NAMES[group.dtype]}","shape":[{shape}]'
            fields += [
                f'{name}:{{{kind},"data_offsets":[{at},{at + size}]}}'
                for name, at in zip(map(encode_basestring_ascii, group.names), count(start, size))
            ]
            start += group.nbytes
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
        layout = file.layout()
        yield layout.header()
        for group in layout.groups:
            for name in group.names:
                data = bytes_of(file.tensors[name])
                if group.parameter is not None:
                    non_finite.scan(*group.parameter, data)
                yield data

    return write_file(path, parts())


def write_file(
    path: Path, parts: Iterable[bytes | memoryview], *, sync: bool = True
) -> FileChecksum:
    digest, size = xxhash.xxh3_64(), 0
    with path.open("xb", buffering=0) as file:
        for part in parts:
            digest.update(part)
            _write_all(file.fileno(), memoryview(part))
            size += len(part)
        if sync:
            os.fsync(file.fileno())
    return FileChecksum(size, digest.hexdigest())


def write_staged(
    staged: FileLayout, body: memoryview, non_finite: NonFiniteCounts, path: Path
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


def _scan_parameters(file: FileLayout, body: memoryview, non_finite: NonFiniteCounts) -> None:
    """Scan adjacent parameters at once, because each NumPy call must wait for the GIL again."""
    end = 0
    for parameter, groups in groupby(file.groups, lambda group: group.parameter):
        start, end = end, end + sum(group.nbytes for group in groups)
        if parameter is not None:
            entry, dtype = parameter
            non_finite.scan(entry, dtype, body[start:end])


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
