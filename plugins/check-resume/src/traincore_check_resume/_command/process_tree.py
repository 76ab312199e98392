"""Running a command, and killing it with all that it started."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil  # type: ignore[import-untyped, unused-ignore]

_SECONDS_BETWEEN_SCANS = 0.25


class ProcessTree:
    """Use it with `with`, whose end sends SIGKILL to every process and waits until all are gone.

    A process group is not enough, because torchrun puts each worker in a session of its own.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], output: Path):
        with output.open("ab") as file:
            self._child = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that Ctrl-C does not make the script save first
            )
        self._root = psutil.Process(self._child.pid)
        self._known = {self._root}
        self._scanned_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        interrupts = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, interrupts)
        try:
            self._kill()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def poll(self) -> int | None:
        """The exit code, once there is one. Call it often, to find processes that will detach."""
        if time.monotonic() > self._scanned_at + _SECONDS_BETWEEN_SCANS:
            self._scanned_at = time.monotonic()
            self._known |= _descendants({self._root})
        return self._child.poll()

    def _kill(self) -> None:
        # All are stopped first, so that none starts another or sees its parent die.
        stopped: set[psutil.Process] = set()
        while running := (self._known | _descendants(self._known)) - stopped:
            _send(running, signal.SIGSTOP)
            stopped |= running
        _send(stopped, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        while any(map(_is_alive, stopped)):  # the next start needs their locks and their memory
            time.sleep(0.01)


def _descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in sorted(processes, key=lambda it: it.pid):
        if process not in found:
            with suppress(psutil.Error):
                found.update(process.children(recursive=True))
    return found


def _send(processes: set[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):  # psutil refuses a process id that has been used again
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    """A process that belongs to another user could not be killed, and is not waited for."""
    with suppress(psutil.Error):
        process.send_signal(0)
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
