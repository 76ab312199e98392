"""Noticing what a plugin does to its process: I/O, output, and things left open."""

import gc
import inspect
import io
import logging
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

PATIENCE = 2.0
"""Seconds that a thread or file gets to go away."""

_IO_EVENTS = (
    *("open", "os.listdir", "os.mkdir", "os.remove", "os.rename", "os.scandir", "os.system"),
    *("socket.__new__", "socket.getaddrinfo", "sqlite3.connect", "subprocess.Popen"),
)
_io_seen: ContextVar[list[str] | None] = ContextVar("io_seen", default=None)


@contextmanager
def watching_io() -> Iterator[list[str]]:
    """Collect this thread's uses of files, sockets, processes and threads. Imports do not count."""
    _add_audit_hook()
    seen: list[str] = []
    token, threads = _io_seen.set(seen), threading.enumerate()
    try:
        yield seen
    finally:
        _io_seen.reset(token)
    seen += [f"the thread {new.name!r}" for new in threading.enumerate() if new not in threads]


@cache  # an audit hook cannot be removed
def _add_audit_hook() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _IO_EVENTS and (seen := _io_seen.get()) is not None and not _is_importing():
            target = arguments[0] if arguments else None
            seen.append(f"{event} {target}" if isinstance(target, str | Path) else event)

    sys.addaudithook(note)


def _is_importing() -> bool:
    frame = inspect.currentframe()
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


@contextmanager
def capturing_output() -> Iterator[io.StringIO]:
    """Collect what any thread prints or logs."""
    output = io.StringIO()
    handler = logging.StreamHandler(output)
    logging.root.addHandler(handler)
    try:
        with redirect_stdout(output), redirect_stderr(output):
            yield output
    finally:
        logging.root.removeHandler(handler)


class OpenThings:
    """The threads and file descriptors of this process, from now on."""

    def __init__(self) -> None:
        self._before = _open_things()

    def left_open(self) -> list[str]:
        deadline = time.monotonic() + PATIENCE
        if self._new():
            gc.collect()
        while (new := self._new()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return new

    def _new(self) -> list[str]:
        return [what for key, what in _open_things().items() if key not in self._before]


def _open_things() -> dict[object, str]:
    things: dict[object, str] = {t: f"the thread {t.name!r}" for t in threading.enumerate()}
    for entry in list(Path("/dev/fd").iterdir()):
        with suppress(OSError):  # such as the one that listed the folder
            status = os.fstat(int(entry.name))
            kind = "the file" if stat.S_ISREG(status.st_mode) else "the connection or pipe"
            name = entry.readlink() if entry.is_symlink() else entry
            things[entry.name, status.st_dev, status.st_ino] = f"{kind} {name}"
    return things
