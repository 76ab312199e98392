"""Running a vendor's client in a child process, and calling its methods with a deadline.

Inside the trainer an SDK can change the weights, because many draw their retry jitter from the
global `random`. It can also patch `sys`, hold the GIL, hold a lock while a loader forks, or hang.
"""

import math
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from traincore._types.errors import TraincoreError
from traincore._utils import client_main
from traincore._utils.client_main import IGNORED_SIGNALS, LENGTH_BYTES, frame
from traincore._utils.messages import redact

_POLL_INTERVAL = 0.05
_TIME_TO_REPORT = 0.25  # seconds of `time_left` that are kept to kill the client and say why
_TIME_TO_DIE = 1.0  # a process that waits for a dead mount outlasts SIGKILL


class ClientError(TraincoreError):
    """A call to a `ClientProcess` failed. Secrets in the message are hidden.

    If the client raised an exception, the message is `Type: text`.
    """

    def __init__(self, message: str, builtin_type: type[Exception] | None = None) -> None:
        super().__init__(redact(message))
        self.builtin_type = builtin_type
        """The nearest built-in class of the client's exception, or None if it raised none."""


class ClientEndedError(ClientError):
    """The client's process has died or was killed, and what it had buffered is lost."""


class ClientTimeoutError(ClientError):
    """The client did not answer in time, so its process was killed."""


class ClientProcess:
    """An object that lives in a child process. Arguments and results cross as pickles.

    `target` names a class or a function, as `package.module:Name`. The child calls it with
    `arguments` at the first `call`, and again at the next if that failed. Use `/path/file.py:Name`
    to load one file without importing its package, which may be slow.

    The child has this process's `sys.path`, and its environment unless `environment` replaces
    it. Its output is appended to `log`, if given. A sink passes `info.time_left` as `time_left`,
    so that no call outlasts the run's `close_timeout`.

    The child ignores Ctrl-C and schedulers' signals. It ends, with its process group, at `kill`,
    at the end of a `with` block, or when this process dies. It is not started again.
    """

    def __init__(
        self,
        target: str,
        *arguments: object,
        environment: Mapping[str, str] | None = None,
        log: Path | None = None,
        time_left: Callable[[], float | None] = lambda: None,
    ) -> None:
        self._log, self._time_left = log, time_left
        import_path = [entry for entry in sys.path if isinstance(entry, str)]  # as `import` does
        self._setup = frame(import_path) + frame(arguments)
        self._call_lock, self._process_lock = threading.RLock(), threading.Lock()
        self._ended = False
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_POLL_INTERVAL)
        try:
            with theirs:
                self.pid = _spawn(target, theirs, environment, log)
                """The child's process id."""
        except BaseException:
            self._socket.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def call(self, method: str, *arguments: object, timeout: float = math.inf) -> Any:
        """Call a method of the client and return its result. Calls from threads take turns.

        Raises `ClientError` if the method does, and the client stays usable. After
        `ClientTimeoutError` or `ClientEndedError` the process is gone.
        """
        request = frame((method, arguments))
        with self._call_lock:
            started = time.monotonic()
            try:
                setup, self._setup = self._setup, b""
                self._send(setup + request, started, timeout)
                length = int.from_bytes(self._receive(LENGTH_BYTES, started, timeout))
                reply = self._receive(length, started, timeout)
            except (EOFError, OSError):
                self.kill()
                see_log = f"; see {self._log}" if self._log else ""
                raise ClientEndedError(f"the client's process ended{see_log}") from None
            except BaseException:  # the reply would be taken for that of the next call
                self.kill()
                raise
        result, error = pickle.loads(reply)
        if error:
            raise ClientError(*error)
        return result

    def kill(self) -> None:
        """End the process, its process group and any call in progress. Any thread may do this."""
        with self._process_lock:
            if not self._ended:
                self._ended = True
                self._send_sigkill(os.kill)  # it has no group of its own while it starts
                self._send_sigkill(os.killpg)
                deadline = time.monotonic() + _TIME_TO_DIE
                while not self._reap() and time.monotonic() < deadline:
                    time.sleep(0.001)
        with self._call_lock:
            self._socket.close()

    def _send(self, data: bytes, started: float, timeout: float) -> None:
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent) :]
            except TimeoutError:
                self._check(started, timeout)

    def _receive(self, length: int, started: float, timeout: float) -> bytearray:
        data = bytearray(length)
        unfilled = memoryview(data)
        while unfilled:
            try:
                if not (count := self._socket.recv_into(unfilled)):
                    raise EOFError
                unfilled = unfilled[count:]
            except TimeoutError:
                self._check(started, timeout)
        return data

    def _check(self, started: float, timeout: float) -> None:
        """Raise if there is no point in waiting longer."""
        # The socket may not show a death: a loader's worker that forked may hold the child's end.
        with self._process_lock:
            if not self._ended and self._reap():
                self._ended = True
                self._send_sigkill(os.killpg)
            if self._ended:
                raise EOFError
        if time.monotonic() - started > timeout:
            raise ClientTimeoutError(f"no answer in {timeout:.0f} seconds")
        if (left := self._time_left()) is not None and left < _TIME_TO_REPORT:
            raise ClientTimeoutError("the client did not answer in time")

    def _send_sigkill(self, send: Callable[[int, int], None]) -> None:
        with suppress(ProcessLookupError, PermissionError):
            send(self.pid, signal.SIGKILL)

    def _reap(self) -> bool:
        """Whether the process has ended. If so, its id is free for reuse from now on."""
        try:
            return os.waitpid(self.pid, os.WNOHANG)[0] != 0
        except ChildProcessError:  # the script ignores SIGCHLD, or reaped it
            return True


def _spawn(
    target: str, connection: socket.socket, environment: Mapping[str, str] | None, log: Path | None
) -> int:
    actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, connection.fileno(), 0)]
    if log is not None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        actions += [(os.POSIX_SPAWN_OPEN, 1, log, flags, 0o666), (os.POSIX_SPAWN_DUP2, 1, 2)]
    # `subprocess` waits on a pipe, which a loader's worker that forks just then would hold open.
    return os.posix_spawn(
        sys.executable,
        # -u: the child ends by SIGKILL, which would lose buffered output.
        [sys.executable, "-P", "-u", client_main.__file__, target, str(os.getpid())],
        dict(os.environ if environment is None else environment),
        file_actions=actions,
        setsigmask=IGNORED_SIGNALS,  # until the child ignores them
    )
