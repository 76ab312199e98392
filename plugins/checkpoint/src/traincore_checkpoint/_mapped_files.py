"""Reading safetensors files by mapping them, in a way that lets the pages go again.

The safetensors library maps files too, but keeps every page that was read until the last tensor is
freed. That doubles the peak memory of a resume.
"""

import json
import math
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from traincore_checkpoint._compat import was_written
from traincore_checkpoint._tensor_file import DTYPE_NAMES, TREE_KEY

_LARGE = 256 << 10  # bytes; releasing a smaller tensor's pages would cost more than it gives
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class _MappedTensor(NamedTuple):
    """A tensor, and where it lies in the mapping of its file."""

    tensor: torch.Tensor
    memory: mmap.mmap
    offset: int


class MappedFiles:
    """The files of one checkpoint. Their tensors stay usable if the files are deleted."""

    def __init__(self) -> None:
        self._large: dict[int, _MappedTensor] = {}  # by the tensor's address

    @property
    def has_large_tensors(self) -> bool:
        return bool(self._large)

    def open(self, path: Path) -> tuple[Any, Callable[[str], torch.Tensor]]:
        """A file's tree, and a function that gives the tensor of a name."""
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        body = 8 + int.from_bytes(memory[:8], "little")
        header = json.loads(memory[8:body])

        def read_tensor(name: str) -> torch.Tensor:
            described = header[name]
            dtype, shape = _DTYPES[described["dtype"]], described["shape"]
            if not (count := math.prod(shape)):
                return torch.empty(shape, dtype=dtype)
            offset = body + described["data_offsets"][0]
            tensor = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(shape)
            if count * dtype.itemsize >= _LARGE:
                self._large[tensor.data_ptr()] = _MappedTensor(tensor, memory, offset)
            return tensor

        return json.loads(header["__metadata__"][TREE_KEY]), read_tensor

    def release(self, part: torch.Tensor) -> None:
        """Unmap a tensor's pages up to the end of `part`, a view of it. A read maps them again."""
        mapped = self._large.get(part.untyped_storage().data_ptr()) if part.is_cpu else None
        if mapped is None or was_written(mapped.tensor):  # what was written is not in the file
            return
        read = mapped.tensor.nbytes
        if part.is_contiguous():
            read = part.data_ptr() + part.nbytes - mapped.tensor.data_ptr()
        start = -(-mapped.offset // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (mapped.offset + read) // mmap.PAGESIZE * mmap.PAGESIZE
        if end > start:
            mapped.memory.madvise(mmap.MADV_DONTNEED, start, end - start)
