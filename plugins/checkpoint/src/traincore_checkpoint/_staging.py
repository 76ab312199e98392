"""The buffer into which a save copies the state, so that training can go on during the write."""

import mmap
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from traincore_checkpoint._compat import pin_memory, unpin_memory
from traincore_checkpoint._tensor_file import TensorFile, round_up

_HEADROOM = 1 << 20  # bytes for the core's own state, and for entries that grow a little
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18  # Linux's values, which `mmap` may not name


class StagingBuffer:
    """Page-aligned CPU memory that every save reuses. It is pinned if the state is on CUDA."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._is_pinned = False
        self._allocating: threading.Thread | None = None
        self._views: dict[str, tuple[int, list[torch.Tensor]]] = {}
        """For each file, its offset in the buffer and a view for each of its tensors."""

    def preallocate(self, state: Mapping[str, Any]) -> None:
        """Map the pages on a thread, because a copy into unmapped pages is several times slower."""
        contents = (t.state_dict() if hasattr(t, "state_dict") else t for t in state.values())
        size = sum(map(_tensor_bytes, contents))
        if self._allocating is None and self._memory is None and size > _HEADROOM:
            self._allocating = threading.Thread(
                target=self._allocate_pages, args=(size,), daemon=True
            )
            self._allocating.start()

    def copy(self, files: Mapping[str, TensorFile]) -> dict[str, tuple[TensorFile, memoryview]]:
        """Copy each file's tensors back to back, starting each file at a multiple of `BLOCK`.

        Returns each file with the copies in place of its tensors, and their bytes.
        """
        self._wait()
        live = {name: list(file.tensors.values()) for name, file in files.items()}
        sizes = {name: sum(t.nbytes for t in tensors) for name, tensors in live.items()}
        if (needed := sum(map(round_up, sizes.values()))) > len(self._bytes) or not self._memory:
            self._allocate(needed)
        assert self._memory is not None
        gpus = {t.device for tensors in live.values() for t in tensors if t.is_cuda}
        if gpus and not self._is_pinned:
            self._is_pinned = pin_memory(self._bytes)
        staged, start = {}, 0
        for name, file in files.items():
            views = self._views_like(live[name], name, start)
            for view, tensor in zip(views, live[name], strict=True):
                view.copy_(tensor, non_blocking=tensor.is_cuda)
            copied = replace(file, tensors=dict(zip(file.tensors, views, strict=True)))
            staged[name] = copied, memoryview(self._memory)[start : start + sizes[name]]
            start += round_up(sizes[name])
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return staged

    def release(self) -> None:
        self._wait()
        self._free()

    def _wait(self) -> None:
        if self._allocating is not None:
            self._allocating.join()
            self._allocating = None

    def _allocate_pages(self, size: int) -> None:
        with suppress(OSError):  # the save will try again, and report it
            self._allocate(size)
            self._bytes.numpy()[:: mmap.PAGESIZE] = 0

    def _allocate(self, size: int) -> None:
        self._free()
        size = round_up(size + size // 128 + _HEADROOM)
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        # Without MADV_WIPEONFORK, each fork of a loader's workers would mark the pages
        # copy-on-write, and the next copy would fault on all of them. MADV_DONTFORK is unsafe: a
        # worker reuses the addresses, and crashes when its garbage collector unmaps the buffer.
        if sys.platform == "linux":
            for advice in (_MADV_WIPEONFORK, _MADV_HUGEPAGE):
                with suppress(OSError):
                    self._memory.madvise(advice)
        with torch.inference_mode(False):
            self._bytes = torch.frombuffer(self._memory, dtype=torch.uint8)

    def _free(self) -> None:
        if self._is_pinned:
            unpin_memory(self._bytes)
        self._memory, self._is_pinned, self._views = None, False, {}
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def _views_like(self, tensors: list[torch.Tensor], file: str, start: int) -> list[torch.Tensor]:
        """Views are reused, because making one costs more than copying a small tensor."""
        earlier_start, views = self._views.get(file, (start, []))
        if (earlier_start, len(views)) != (start, len(tensors)) or not all(
            map(_has_same_layout, views, tensors)
        ):
            views, offset = [], start
            for tensor in tensors:
                end = offset + tensor.nbytes
                views.append(self._bytes[offset:end].view(tensor.dtype).view(tensor.shape))
                offset = end
            self._views[file] = start, views
        return views


def _tensor_bytes(value: object, depth: int = 0) -> int:
    if isinstance(value, torch.Tensor):
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
        return value.nbytes if is_plain and value.layout is torch.strided else 0
    inner = value.values() if isinstance(value, dict) and depth < 4 else ()
    return sum(_tensor_bytes(each, depth + 1) for each in inner)


def _has_same_layout(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype is other.dtype and one.shape == other.shape
