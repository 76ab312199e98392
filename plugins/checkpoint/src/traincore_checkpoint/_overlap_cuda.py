"""Copying from one GPU on a side stream, so that neither the host nor the next step waits."""

import time
from functools import partial

import torch

from traincore_checkpoint._compat_storage import WriteHook

Copies = list[tuple[torch.Tensor, torch.Tensor]]
"""Targets in the staging buffer, and their sources, which share one storage."""

_POLL_SECONDS = 0.001
_SECONDS_BETWEEN_QUERIES = 30


class DeviceCopier:
    """Call `start` on the training thread, and `finish` on another."""

    def __init__(self, hook: WriteHook, device: torch.device) -> None:
        self._hook = hook
        self._device = device
        self._side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._guarded: list[torch.UntypedStorage] = []
        self._events: list[torch.cuda.Event] = []  # held, so that `start` is what destroys them
        # The stream's last copy sets this flag. Waiting for an event instead, or even asking about
        # one, would break a CUDA graph that training is capturing.
        with torch.inference_mode(False):
            self._one = torch.ones(1, dtype=torch.uint8, device=device)
            self._flag = torch.ones(1, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._is_done = self._flag.numpy()

    def start(self, by_storage: list[Copies]) -> None:
        training = torch.cuda.current_stream(self._device)
        # A graph's replay writes without calling any hook, so it must queue behind the copies.
        stream = training if _may_replay_graphs() else self._side
        stream.wait_stream(training)
        self._is_done[0], self._events = 0, []
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            for copies in by_storage:
                for target, source in copies:
                    target.copy_(source, non_blocking=True)
                    source.record_stream(stream)  # `resize_` frees CUDA memory without the hook
                self._events.append(stream.record_event())
            self._flag.copy_(self._one, non_blocking=True)
        for copies, event in zip(by_storage, self._events, strict=True):
            storage = copies[0][1].untyped_storage()
            if self._hook.set(storage, partial(self._before_write, training, event)):
                self._guarded.append(storage)
            else:
                training.wait_event(event)

    def finish(self) -> None:
        next_query = time.monotonic() + _SECONDS_BETWEEN_QUERIES
        try:
            while not self._is_done[0]:
                time.sleep(_POLL_SECONDS)
                if time.monotonic() > next_query:
                    next_query += _SECONDS_BETWEEN_QUERIES
                    with torch.cuda.device(self._device):
                        self._side.query()  # raises if the device has failed, and will never finish
        finally:
            while self._guarded:
                self._hook.clear(self._guarded.pop())

    def _before_write(self, training: torch.cuda.Stream, event: torch.cuda.Event) -> None:
        # A capture cannot wait for an event from outside it. `torch.cuda.graph` has synchronised.
        if not self._is_done[0] and not torch.cuda.is_current_stream_capturing():
            training.wait_event(event)
            torch.cuda.current_stream(self._device).wait_event(event)


def _may_replay_graphs() -> bool:
    """Whether the process has captured a graph, which leaves a memory pool of its own."""
    if torch.cuda.get_allocator_backend() != "native":
        return True
    segments = torch.cuda.memory_snapshot(include_traces=False)  # type: ignore[no-untyped-call]
    return any(tuple(each["segment_pool_id"]) != (0, 0) for each in segments)
