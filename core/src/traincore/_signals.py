"""Turning SIGTERM, SIGUSR1 and Ctrl-C into a request that the next boundary honours."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

_HANDLED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_SIBLING_DELAY = 0.3  # seconds by which a scheduler may reach a worker before it reaches us
_NUDGE_INTERVAL = 0.1

_installed: list["SignalHandler"] = []


class SignalHandler:
    def __init__(self, grace: float, on_signal: Callable[[], None]) -> None:
        self.received: int | None = None
        self.raised: BaseException | None = None
        """The exception that carried the signal to the user's code, once one has."""
        self.hurried = False
        """A second Ctrl-C came, so nothing is to be waited for."""
        self._grace = grace
        self._on_signal = on_signal
        self._previous: dict[int, Any] = {}
        self._from_user_handler: BaseException | None = None
        self._shields = 0
        self._overdue = self._was_signalled = False
        self._done = threading.Event()
        self._nudger: threading.Thread | None = None

    def install(self) -> None:
        """Does nothing off the main thread, and leaves ignored signals ignored."""
        if threading.current_thread() is threading.main_thread():
            _installed.append(self)
            for number in _HANDLED:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)

    def uninstall(self) -> None:
        self._done.set()
        if self._nudger is not None:
            self._nudger.join()
        if self.received is not None and signal.SIGCHLD in self._previous:
            self._forget_dead_workers()
        self._restore_handlers()
        if self in _installed:
            _installed.remove(self)

    def receive(self, number: int) -> None:
        """Act as if the signal had come."""
        if self.received is None:
            self.received = number
            self._on_signal()
            if self in _installed:
                self._nudger = threading.Thread(target=self._enforce_grace, daemon=True)
                self._nudger.start()

    def exception(self) -> BaseException:
        """The exception with which to leave. Taking it ends the grace period."""
        assert self.received is not None
        self._done.set()
        self.raised = self._from_user_handler or (
            KeyboardInterrupt()
            if self.received == signal.SIGINT
            else SystemExit(128 + self.received)
        )
        return self.raised

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """The end of the grace period does not cut this short. A second Ctrl-C does."""
        self._shields += 1
        try:
            yield
        finally:
            self._shields -= 1

    def arrives_soon(self) -> bool:
        """Whether a signal has come, or comes within the moment that it takes to reach us."""
        deadline = time.monotonic() + (_SIBLING_DELAY if self._previous else 0)
        while self.received is None and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.received is not None

    def guard_against_dying_workers(self) -> None:
        """Keep torch's SIGCHLD handler from raising inside a step when workers share our signal."""
        if self._previous and signal.SIGCHLD not in self._previous:
            handler = signal.getsignal(signal.SIGCHLD)
            if getattr(handler, "__module__", "").startswith("torch."):
                self._previous[signal.SIGCHLD] = handler
                signal.signal(signal.SIGCHLD, self._handle_child)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._overdue and number == self.received:
            self._overdue = False
            if not self._shields and self.raised is None:
                raise self.exception()
            return
        # `received` would also count a signal that only another rank has told of.
        is_second, self._was_signalled = self._was_signalled, True
        if number == signal.SIGINT and is_second:
            self.hurried = True
            self._done.set()
            self.raised = KeyboardInterrupt()
            raise self.raised
        self.receive(number)
        self.guard_against_dying_workers()
        previous = self._previous[number]
        if callable(previous) and previous is not signal.default_int_handler:
            try:
                previous(number, frame)
            except BaseException as error:  # such as its sys.exit(), which waits for the boundary
                self._from_user_handler = error

    def _handle_child(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous[signal.SIGCHLD](number, frame)
        except RuntimeError:
            if not self.arrives_soon():
                raise
        if self.received is not None and _waits_for_worker(frame):
            # A worker that died while sending would keep that wait blocked for ever.
            raise RuntimeError("A DataLoader worker ended with the signal.")

    def _forget_dead_workers(self) -> None:
        # torch reports each loader's dead workers once. Later it would mask our exit code.
        for _ in range(100):
            with suppress(RuntimeError):
                self._previous[signal.SIGCHLD](signal.SIGCHLD, None)
                return

    def _enforce_grace(self) -> None:
        wait = min(self._grace, threading.TIMEOUT_MAX)
        while not self._done.wait(wait) and self.received in self._previous:
            self._overdue = True
            # A real signal, because only that wakes the main thread from a blocking call.
            signal.pthread_kill(threading.main_thread().ident or 0, self.received)
            wait = _NUDGE_INTERVAL

    def _restore_handlers(self) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) in (self._handle, self._handle_child):  # else the user's
                signal.signal(number, previous)


def _waits_for_worker(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name != "_try_get_data":
        frame = frame.f_back
    return frame is not None


def _restore_in_child() -> None:
    while _installed:
        _installed.pop()._restore_handlers()


os.register_at_fork(after_in_child=_restore_in_child)
