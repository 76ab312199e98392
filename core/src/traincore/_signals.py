"""Turning SIGTERM, its kin and Ctrl-C into a request that the next boundary honours.

Several runs may be open in one process. Each one's handler calls the handler that it replaced, so
all of them hear of a signal, and they may end in any order.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

_HANDLED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# Programs use these to reload settings, dump stacks or requeue, and then mean to go on.
_HANDLED_IF_UNUSED = (signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)
_WORKER_HEAD_START = 0.3  # seconds by which a scheduler's signal may reach a worker first
_REPEAT_INTERVAL = 0.1  # seconds between tries to interrupt a run whose grace period has ended

_installed: list["SignalHandler"] = []
# The address of a signal's handler, or None for the default action. `signal.getsignal` knows
# nothing of handlers that C code sets, such as `faulthandler.register`.
_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


class SignalHandler:
    """Records a signal for one run, and raises in the script if no boundary comes in time.

    Args:
        grace: The seconds that the run has to reach a boundary.
        on_signal: Called when the first signal comes.
        is_waiting_for_worker: Tells whether a frame is waiting for a `DataLoader`'s worker.
    """

    def __init__(
        self,
        grace: float,
        on_signal: Callable[[], None],
        is_waiting_for_worker: Callable[[FrameType | None], bool],
    ) -> None:
        self.received: int | None = None
        self.raised: BaseException | None = None
        """The exception that carried the signal to the script, once one has."""
        self.hurried = False
        """A second Ctrl-C came, so the run must wait for nothing."""
        self._grace = grace
        self._on_signal = on_signal
        self._is_waiting_for_worker = is_waiting_for_worker
        self._previous: dict[int, Any] = {}
        self._c_handlers: dict[int, int] = {}
        self._from_user_handler: BaseException | None = None
        self._from_other_runs: list[tuple[int, BaseException]] = []
        self._shields = 0
        self._is_overdue = self._was_signalled = False
        self._done = threading.Event()
        self._grace_timer: threading.Thread | None = None

    def install(self) -> None:
        """Does nothing off the main thread, and leaves ignored signals ignored."""
        if threading.current_thread() is threading.main_thread():
            self._was_signalled = any(each._was_signalled for each in _installed)
            _installed.append(self)
            for number in _HANDLED:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)
            for number in _HANDLED_IF_UNUSED:
                if _c_handler(number) is None or _goes_to_a_run(number):
                    self._previous[number] = signal.signal(number, self._handle)
                    self._c_handlers[number] = _c_handler(number)

    def uninstall(self) -> None:
        self._done.set()
        if self._grace_timer is not None:
            self._grace_timer.join()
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
                self._grace_timer = threading.Thread(target=self._enforce_grace, daemon=True)
                self._grace_timer.start()

    def exception(self) -> BaseException:
        """The exception with which to leave. Taking it ends the grace period."""
        assert self.received is not None
        is_ctrl_c = self.received == signal.SIGINT
        default = KeyboardInterrupt() if is_ctrl_c else SystemExit(128 + self.received)
        return self._leave_with(self._from_user_handler or default)

    def note_exception(self, error: BaseException | None) -> None:
        """The run is ending with `error`. If another run raised that for a signal, adopt it."""
        for number, exception in self._from_other_runs:
            if error is exception:
                self._done.set()
                self.received, self.raised = self.received or number, error

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """The end of a grace period does not cut this block short. A second Ctrl-C does."""
        self._shields += 1
        try:
            yield
        finally:
            self._shields -= 1

    def arrives_soon(self) -> bool:
        """Whether a signal has come, or comes in the moment by which it may lag a worker's."""
        deadline = time.monotonic() + (_WORKER_HEAD_START if self._previous else 0)
        while self.received is None and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.received is not None

    def guard_against_dying_workers(self) -> None:
        """Keep torch's SIGCHLD handler from raising in a step when the workers get our signal."""
        if self._previous and signal.SIGCHLD not in self._previous:
            handler = signal.getsignal(signal.SIGCHLD)
            if getattr(handler, "__module__", "").startswith("torch."):
                self._previous[signal.SIGCHLD] = handler
                signal.signal(signal.SIGCHLD, self._handle_child)

    def _leave_with(self, exception: BaseException) -> BaseException:
        assert self.received is not None
        self._done.set()
        self.raised = exception
        for other in _installed:
            if other is not self:
                other._from_other_runs.append((self.received, exception))
        return exception

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number in _HANDLED_IF_UNUSED and not _goes_to_a_run(number):
            return  # the script has set a handler since, which calls the one that it replaced
        # The run that was entered last gets each signal first, so it acts for all of them.
        if overdue := [each for each in _installed if each._is_overdue and each.received == number]:
            for each in overdue:
                each._is_overdue = False
            if not any(each._shields for each in _installed) and overdue[0].raised is None:
                raise overdue[0].exception()
            return
        # `received` would also count a signal that only another rank has told of.
        is_second, self._was_signalled = self._was_signalled, True
        if number == signal.SIGINT and is_second:
            for each in _installed:
                each.hurried = True
            self.received = self.received or number
            raise self._leave_with(KeyboardInterrupt())
        self.receive(number)
        self.guard_against_dying_workers()
        previous = self._previous[number]
        if callable(previous) and previous is not signal.default_int_handler:
            try:
                previous(number, frame)
            except BaseException as error:  # such as its sys.exit(), which waits for the boundary
                for each in _installed:
                    each._from_user_handler = error

    def _handle_child(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous[signal.SIGCHLD](number, frame)
        except RuntimeError:
            if not self.arrives_soon():
                raise
        if self.received is not None and self._is_waiting_for_worker(frame):
            # A worker that died while sending would keep that wait blocked for ever.
            raise RuntimeError("A DataLoader worker ended with the signal.")

    def _forget_dead_workers(self) -> None:
        # torch reports each loader's dead workers once. A later report would mask the exit code.
        for _ in range(100):
            with suppress(RuntimeError):
                self._previous[signal.SIGCHLD](signal.SIGCHLD, None)
                return

    def _enforce_grace(self) -> None:
        wait = min(self._grace, threading.TIMEOUT_MAX)
        while not self._done.wait(wait) and self.received in self._previous:
            self._is_overdue = True
            # A real signal, because only that wakes the main thread from a blocking call.
            signal.pthread_kill(threading.main_thread().ident or 0, self.received)
            wait = _REPEAT_INTERVAL

    def _has_lost_to_c_code(self, number: int) -> bool:
        return number in self._c_handlers and self._c_handlers[number] != _c_handler(number)

    def _restore_handlers(self) -> None:
        """Take this run's handlers out of the chain. One that the script set since then stays."""
        own = (self._handle, self._handle_child)
        for number, previous in self._previous.items():
            if signal.getsignal(number) in own and not self._has_lost_to_c_code(number):
                signal.signal(number, previous)
            for later in _installed:
                if later._previous.get(number) in own:
                    later._previous[number] = previous


def _goes_to_a_run(number: int) -> bool:
    return any(
        signal.getsignal(number) == each._handle and not each._has_lost_to_c_code(number)
        for each in _installed
    )


def _restore_in_child() -> None:
    while _installed:
        _installed.pop()._restore_handlers()


os.register_at_fork(after_in_child=_restore_in_child)
