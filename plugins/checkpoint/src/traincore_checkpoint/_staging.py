"""The buffer into which a save copies the state, so that training can go on during the write."""

import mmap
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from traincore_checkpoint._compat import pin_memory, unpin_memory
from traincore_checkpoint._overlap import OverlappedCopy
from traincore_checkpoint._tensor_file import FileLayout, TensorFile, TensorGroup, round_up

_HEADROOM = 1 << 20  # bytes for the core's own state, and for entries that grow a little
_LARGE = 128 << 10  # bytes; a smaller tensor is copied sooner than a copy is arranged for it
_PACKED = 16 << 20  # bytes of small tensors in one call, which a GPU needs as spare memory
_MOST_PACKED = 1024  # tensors in one call; it passes over them often, so they must stay in cache
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18  # Linux's values, which `mmap` may not name


class StagingBuffer:
    """Page-aligned CPU memory that every save reuses. It is pinned if the state is on CUDA."""

    def __init__(self, overlap: OverlappedCopy | None = None) -> None:
        self._overlap = overlap
        self._memory: mmap.mmap | None = None
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._pinned_on: torch.device | None = None
        self._allocating: threading.Thread | None = None
        self._has_tried_to_pin = False
        self._small_sources: list[list[torch.Tensor]] = []

    def preallocate(self, state: Mapping[str, Any]) -> None:
        """Map the pages on a thread, because a copy into unmapped pages is several times slower."""
        contents = (t.state_dict() if hasattr(t, "state_dict") else t for t in state.values())
        size = sum(map(_tensor_bytes, contents))
        if self._allocating is None and self._memory is None and size > _HEADROOM:
            self._allocating = threading.Thread(
                target=self._allocate_pages, args=(size,), daemon=True
            )
            self._allocating.start()

    def copy(self, files: Mapping[str, TensorFile]) -> dict[str, tuple[FileLayout, memoryview]]:
        """Copy each file's tensors back to back, starting each file at a multiple of `BLOCK`.

        Returns each file's layout and bytes. The bytes are complete after `finish_copy`.
        """
        self._wait()
        layouts = {name: file.layout() for name, file in files.items()}
        needed = sum(round_up(layout.nbytes) for layout in layouts.values())
        if needed > len(self._bytes) or not self._memory:
            self._allocate(needed)
        assert self._memory is not None
        devices = {
            files[name].tensors[group.names[0]].device
            for name, layout in layouts.items()
            for group in layout.groups
        }
        gpus = [device for device in devices if device.type == "cuda"]
        if gpus and not self._has_tried_to_pin:
            self._has_tried_to_pin = True
            self._pinned_on = gpus[0] if pin_memory(self._bytes, gpus[0]) else None
        # A copy to memory that is not pinned blocks the host, on whichever stream it is.
        overlap = self._overlap if self._pinned_on or not gpus else None
        staged, end = {}, 0
        for name, layout in layouts.items():
            start = end = round_up(end)
            for group in layout.groups:
                self._copy_group(group, files[name].tensors, end, overlap)
                end += group.nbytes
            staged[name] = layout, memoryview(self._memory)[start:end]
        if overlap is not None:
            overlap.start(gpus)
        else:
            for gpu in gpus:
                torch.cuda.current_stream(gpu).synchronize()
        return staged

    def finish_copy(self) -> float:
        """Call on the thread that writes. Returns the seconds that training waited since `copy`."""
        return 0.0 if self._overlap is None else self._overlap.finish()

    def drop_sources(self) -> None:
        """Call after the write. Freeing many small tensors would be a sixth of training's wait."""
        self._small_sources.clear()

    def release(self) -> None:
        self._wait()
        self._free()
        if self._overlap is not None:
            self._overlap.release()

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
        if self._pinned_on is not None:
            unpin_memory(self._bytes, self._pinned_on)
        self._memory, self._pinned_on, self._has_tried_to_pin = None, None, False
        self._bytes = torch.empty(0, dtype=torch.uint8)

    @torch.no_grad()
    def _copy_group(
        self,
        group: TensorGroup,
        tensors: Mapping[str, torch.Tensor],
        start: int,
        overlap: OverlappedCopy | None,
    ) -> None:
        if not (size := group.bytes_each):
            return
        sources = list(map(tensors.__getitem__, group.names))
        targets = self._bytes[start : start + group.nbytes].view(group.dtype).view(-1, *group.shape)
        if size < _LARGE and len(sources) > 1:
            count = min(_PACKED // size, _MOST_PACKED)
            if group.nbytes <= _PACKED:
                self._small_sources.append(sources)
            for first in range(0, len(sources), count):
                _pack(sources[first : first + count], targets[first : first + count])
            return
        for target, source in zip(targets.unbind(), sources, strict=True):
            if size < _LARGE or overlap is None or not overlap.add(target, source):
                target.copy_(source, non_blocking=source.is_cuda)


def _pack(sources: list[torch.Tensor], targets: torch.Tensor) -> None:
    """Copy tensors that are alike to the rows of `targets`, with one transfer from a device."""
    first = sources[0]
    rows = targets if first.is_cpu else torch.empty_like(targets, device=first.device)
    if first.ndim:
        torch.cat(sources, out=rows.flatten(0, 1))  # `stack` may make a view of each
    else:
        torch.stack(sources, out=rows)
    if rows is not targets:
        targets.copy_(rows, non_blocking=first.is_cuda)


def _tensor_bytes(value: object, depth: int = 0) -> int:
    if isinstance(value, torch.Tensor):
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
        return value.nbytes if is_plain and value.layout is torch.strided else 0
    inner = value.values() if isinstance(value, dict) and depth < 4 else ()
    return sum(_tensor_bytes(each, depth + 1) for each in inner)
