"""The one reused buffer into which the state is copied, so that training can go on."""

import mmap
import threading
from collections.abc import Mapping
from contextlib import suppress

import torch

from traincore_checkpoint._tensor_file import Slot, round_up

_HEADROOM = 1 << 20  # for the position, and for what grows a little


class Staging:
    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._is_pinned = False
        self._preparing: threading.Thread | None = None
        self._views: dict[str, tuple[int, list[Slot], list[torch.Tensor]]] = {}

    def prepare(self, size: int) -> None:
        """Get the memory ahead: a first copy into fresh pages is several times slower."""
        if self._preparing is None and self._memory is None and size > _HEADROOM:
            self._preparing = threading.Thread(target=self._touch, args=(size,), daemon=True)
            self._preparing.start()

    def copy(
        self, files: Mapping[str, tuple[list[Slot], list[torch.Tensor]]]
    ) -> dict[str, memoryview]:
        """Copy each file's tensors, back to back from a block's start, and return its bytes."""
        self._wait()
        sizes = {file: sum(t.nbytes for t in tensors) for file, (_, tensors) in files.items()}
        if (needed := sum(map(round_up, sizes.values()))) > len(self._bytes) or not self._memory:
            self._allocate(needed)
        assert self._memory is not None
        gpus = {t.device for _, tensors in files.values() for t in tensors if t.is_cuda}
        if gpus and not self._is_pinned:
            self._pin()
        staged, start = {}, 0
        for file, (slots, tensors) in files.items():
            for view, tensor in zip(self._views_of(file, start, slots), tensors, strict=True):
                view.copy_(tensor, non_blocking=tensor.is_cuda)
            staged[file] = memoryview(self._memory)[start : start + sizes[file]]
            start += round_up(sizes[file])
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return staged

    def release(self) -> None:
        self._wait()
        self._drop()

    def _wait(self) -> None:
        if self._preparing is not None:
            self._preparing.join()
            self._preparing = None

    def _touch(self, size: int) -> None:
        with suppress(OSError):  # the save will try again, and report it
            self._allocate(size)
            self._bytes.numpy()[:: mmap.PAGESIZE] = 0

    def _allocate(self, size: int) -> None:
        self._drop()
        size = round_up(size + size // 128 + _HEADROOM)
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        # Without the first, each fork of a loader's workers would make the next copy fault again.
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
            with suppress(AttributeError, OSError):
                self._memory.madvise(getattr(mmap, advice))
        with torch.inference_mode(False):
            self._bytes = torch.frombuffer(self._memory, dtype=torch.uint8)

    def _pin(self) -> None:
        # In place: torch's pinned allocator would round the size up to a power of two.
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        self._is_pinned = not int(
            runtime.cudaHostRegister(self._bytes.data_ptr(), len(self._bytes), 0)
        )

    def _drop(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr())  # type: ignore[no-untyped-call]
        self._memory, self._is_pinned, self._views = None, False, {}
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def _views_of(self, file: str, start: int, slots: list[Slot]) -> list[torch.Tensor]:
        """Kept from save to save, because making a view costs more than copying a small tensor."""
        if self._views.get(file, ())[:2] != (start, slots):
            views, offset = [], start
            for _, dtype, shape in slots:
                end = offset + shape.numel() * dtype.itemsize
                views.append(self._bytes[offset:end].view(dtype).view(shape))
                offset = end
            self._views[file] = start, slots, views
        return self._views[file][2]
