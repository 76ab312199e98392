"""Copying large tensors while the next step runs.

Each one's storage has a hook until it is copied, so a write that comes early waits, and no tensor
moves. A tensor that could be written without torch's knowledge is not accepted.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Self

import numpy as np
import torch

import traincore
from traincore import CheckpointError
from traincore_checkpoint._compat_storage import WriteHook, identity
from traincore_checkpoint._overlap_cuda import Copies, DeviceCopier

_WORTH_A_HOOK = 128 << 10  # bytes

Reader = tuple[torch.Tensor, Callable[[], None]]
"""A tensor on the CPU, and a function that reads its memory without calling torch."""


class OverlappedCopy:
    """For each save: `add` tensors and `start` on the training thread, and `finish` on another."""

    def __init__(self, hook: WriteHook) -> None:
        self._hook = hook
        self._added: dict[int, Copies] = {}
        self._on_host: list[_HostCopy] = []
        self._reading: list[_HostCopy] = []
        self._devices: dict[torch.device, DeviceCopier] = {}

    @classmethod
    def if_supported(cls, *, warn: bool) -> Self | None:
        if hook := WriteHook.find():
            return cls(hook)
        if warn:
            traincore.warn(
                f"torch {torch.__version__} lacks the storage hook that the checkpoint option "
                "overlap=True needs, so training waits for each copy. torch 2.13 has it."
            )
        return None

    def add(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        """Take on a copy, or return False if the caller must make it now."""
        if not _can_be_guarded(source):
            return False
        self._added.setdefault(identity(source.untyped_storage()), []).append((target, source))
        return True

    def can_read_later(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and tensor.nbytes >= _WORTH_A_HOOK and _can_be_guarded(tensor)

    def start_reading(self, readers: Sequence[Reader]) -> None:
        """Call each function before its tensor is next written, or else in `finish`."""
        by_storage: dict[int, list[Reader]] = {}
        for reader in readers:
            by_storage.setdefault(identity(reader[0].untyped_storage()), []).append(reader)
        self._reading = [_HostCopy(self._hook, each) for each in by_storage.values()]
        for each in self._reading:
            each.guard()

    def start(self, gpus: Iterable[torch.device]) -> None:
        """`gpus` have been asked for other copies, for which `finish` is to wait too."""
        by_storage, self._added = self._added.values(), {}
        self._on_host = [
            _HostCopy(self._hook, [_copier(*copy) for copy in each])
            for each in by_storage
            if each[0][1].is_cpu
        ]
        for gpu in gpus:
            if gpu not in self._devices:
                self._devices[gpu] = DeviceCopier(self._hook, gpu)
            self._devices[gpu].start([each for each in by_storage if each[0][1].device == gpu])
        for copy in self._on_host:
            copy.guard()

    def finish(self) -> float:
        """Complete every copy. Returns the seconds that early writes spent waiting."""
        on_host, self._on_host, self._reading = [*self._on_host, *self._reading], [], []
        for copy in on_host:
            copy.run()
        for device in self._devices.values():
            device.finish()
        if any(copy.is_torn for copy in on_host):
            raise CheckpointError(
                "A write was interrupted as it waited for a checkpoint's copy, so that checkpoint "
                "was dropped. Start again to resume from the one before it."
            )
        return sum(copy.waited for copy in on_host)

    def release(self) -> None:
        """Free what is CUDA's now. A forked worker would abort if its garbage collector did."""
        self._devices = {}


class _HostCopy:
    """The copies and other reads of one CPU storage. A writer that comes first does them."""

    def __init__(self, hook: WriteHook, readers: Sequence[Reader]) -> None:
        self.waited = 0.0
        self.is_torn = False
        self._hook = hook
        self._storage = readers[0][0].untyped_storage()
        self._reads = [read for _, read in readers]
        self._memory = hook.hold_memory(readers[0][0])
        self._lock = threading.Lock()

    def guard(self) -> None:
        if self._memory is None or not self._hook.set(self._storage, self._before_write):
            self._copy()

    def run(self) -> None:
        with self._lock:
            self._finish()

    def _before_write(self) -> None:
        started = time.perf_counter()
        with self._lock:
            self._finish()
            self.waited += time.perf_counter() - started

    def _finish(self) -> None:
        if self._reads:
            self._copy()
            # torch goes on with its write if an exception, such as Ctrl-C's, ends the hook.
            self.is_torn = not self._hook.clear(self._storage)

    def _copy(self) -> None:
        for read in self._reads:
            read()
        self._reads, self._memory = [], None


def _can_be_guarded(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    # Memory that came from NumPy or a file, or that NumPy has a view of, cannot be resized.
    if not storage.resizable() or tensor.is_neg() or tensor.is_conj():
        return False
    return tensor.is_cuda or (tensor.is_cpu and not storage.is_shared())


def _copier(target: torch.Tensor, source: torch.Tensor) -> Reader:
    # The arrays are read without torch, which would call the hook, and start a pool of threads.
    return source, partial(_copy_array, _raw(target), _raw(source))


def _copy_array(target: SimpleNamespace, source: SimpleNamespace) -> None:
    np.copyto(np.asarray(target), np.asarray(source))


def _raw(tensor: torch.Tensor) -> SimpleNamespace:
    """The tensor's memory for `np.asarray`. Unlike `numpy()`, this leaves the storage resizable."""
    width = tensor.itemsize
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "typestr": f"<u{width}",
        "shape": tuple(tensor.shape),
        "strides": tuple([step * width for step in tensor.stride()]),
    }
    return SimpleNamespace(__array_interface__=interface, owner=tensor)
