"""Copying from a CUDA device without waiting, so that any thread may then wait for the copy."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

import torch

from traincore._types.errors import LogError

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class CudaCopy:
    """A tensor on its way to pinned memory."""

    __slots__ = ("_device", "_event", "tensor")

    # Freeing pinned memory records an event on the stream that filled it. That spoils a graph which
    # the stream is capturing, and aborts the process after a fork or a device's failure. So a
    # dropped copy's parts wait here for the next copy, which shows that none of these is the case.
    _dropped: ClassVar[list[object]] = []

    def __init__(self, source: torch.Tensor) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise LogError(
                "A tensor has no value while a CUDA graph is captured. Log it after the replay."
            )
        self._device = source.device
        # The copy is queued on the current stream, so it sees the values as they are at this call.
        self.tensor = source.detach().to("cpu", non_blocking=True)
        """Its contents are valid once the copy is done."""
        # It is a blocking event, so that waiting for it does not spin.
        event: Any = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device))
        self._event = event
        self._dropped.clear()

    def __del__(self) -> None:
        if hasattr(self, "_event"):
            self._dropped.append((self.tensor, self._event))

    def is_done(self) -> bool:
        if (event := self._event) is not None:
            with _from_any_thread(self._device):
                if event.query():
                    self._event = None
        return self._event is None

    def synchronize(self) -> None:
        if (event := self._event) is not None:
            with _from_any_thread(self._device):
                event.synchronize()
            self._event = None


@contextmanager
def _from_any_thread(device: torch.device) -> Iterator[None]:
    """Make it harmless for this thread to ask about an event.

    An event's methods use the thread's own device, and a new thread's is GPU 0, where they would
    make a context. They also fail, and spoil the graph, while any thread captures one in the
    default mode, unless this thread has left that mode. NCCL's watchdog in torch does the same.
    """
    with torch.cuda.device(device):
        torch.cuda.set_device(device)  # the guard alone gives a new thread no context on GPU 0
        before = _exchange_capture_mode(_RELAXED)
        try:
            yield
        finally:
            _exchange_capture_mode(before)


def _exchange_capture_mode(mode: int) -> int:
    """Set this thread's mode, and return the one that it had. torch has no name for this."""
    value = ctypes.c_int(mode)
    if (driver := _driver()) is not None:
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(value))
    return value.value


@cache
def _driver() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:  # ROCm
        return None
