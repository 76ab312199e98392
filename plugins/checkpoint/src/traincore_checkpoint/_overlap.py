"""Copying large tensors while the next step runs.

Each one's storage has a hook until it is copied, so a write that comes early waits, and no tensor
moves. A tensor that could be written without torch's knowledge is not accepted.
"""

import threading
import time
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Self

import numpy as np
import torch

import traincore
from traincore import CheckpointError
from traincore_checkpoint._compat_storage import WriteHook, identity
from traincore_checkpoint._overlap_cuda import Copies, DeviceCopier


class OverlappedCopy:
    """For each save: `add` tensors and `start` on the training thread, and `finish` on another."""

    def __init__(self, hook: WriteHook) -> None:
        self._hook = hook
        self._added: dict[int, Copies] = {}
        self._on_host: list[_HostCopy] = []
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
        storage = source.untyped_storage()
        # Memory that came from NumPy or a file, or that NumPy has a view of, cannot be resized.
        if not storage.resizable() or source.is_neg() or source.is_conj():
            return False
        if not source.is_cuda and (not source.is_cpu or storage.is_shared()):
            return False
        self._added.setdefault(identity(storage), []).append((target, source))
        return True

    def start(self, gpus: Iterable[torch.device]) -> None:
        """`gpus` have been asked for other copies, for which `finish` is to wait too."""
        by_storage, self._added = self._added.values(), {}
        self._on_host = [_HostCopy(self._hook, each) for each in by_storage if each[0][1].is_cpu]
        for gpu in gpus:
            if gpu not in self._devices:
                self._devices[gpu] = DeviceCopier(self._hook, gpu)
            self._devices[gpu].start([each for each in by_storage if each[0][1].device == gpu])
        for copy in self._on_host:
            copy.guard()

    def finish(self) -> float:
        """Complete every copy. Returns the seconds that early writes spent waiting."""
        on_host, self._on_host = self._on_host, []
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


class _HostCopy:
    """The copies from one CPU storage. A writer that comes first makes them itself."""

    def __init__(self, hook: WriteHook, copies: Copies) -> None:
        self.waited = 0.0
        self.is_torn = False
        self._hook = hook
        self._storage = copies[0][1].untyped_storage()
        # The arrays are read without torch, which would call the hook, and start a pool of threads.
        self._arrays = [(_raw(target), _raw(source)) for target, source in copies]
        self._memory = hook.hold_memory(copies[0][1])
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
        if self._arrays:
            self._copy()
            # torch goes on with its write if an exception, such as Ctrl-C's, ends the hook.
            self.is_torn = not self._hook.clear(self._storage)

    def _copy(self) -> None:
        for target, source in self._arrays:
            np.copyto(np.asarray(target), np.asarray(source))
        self._arrays, self._memory = [], None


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
