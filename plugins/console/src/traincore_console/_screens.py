"""Where the console writes. Each screen has lines that stay, and a meter that is drawn again."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol, TextIO

from traincore_console._meter import Meter
from traincore_console._text import width

_BLOCKS = " ▏▎▍▌▋▊▉█"
_ERASE = "\r\x1b[K"


class Screen(Protocol):
    def write(self, lines: Sequence[str]) -> None: ...

    def draw(self, meter: Meter, values: Sequence[str], *, final: bool) -> None: ...


def choose_screen(interval: float) -> Screen:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(shell := ipython.get_ipython(), "kernel"):
        return Notebook(shell)
    with suppress(AttributeError, ValueError):  # there may be no stream, or a closed one
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return Terminal(sys.stderr)
    return Log(sys.stderr, interval)


class Log:
    """A file or a pipe."""

    def __init__(self, stream: TextIO, interval: float) -> None:
        self._stream = stream
        self._interval = interval
        self._due = 0.0
        self._drawn = ""

    def write(self, lines: Sequence[str]) -> None:
        _send(self._stream, _joined(lines))

    def draw(self, meter: Meter, values: Sequence[str], *, final: bool) -> None:
        if final or (time.monotonic() >= self._due and meter.position and meter.position.batches):
            line = meter.line(values, columns=300, bar=None)
            if line != self._drawn:
                self.write([line])
                self._drawn, self._due = line, time.monotonic() + self._interval


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._bar = _BLOCKS if _encoding(stream).lower().startswith("utf") else " #"
        self._drawn = ""

    def write(self, lines: Sequence[str]) -> None:
        _send(self._stream, (_ERASE if self._drawn else "") + _joined(lines))
        self._drawn = ""

    def draw(self, meter: Meter, values: Sequence[str], *, final: bool) -> None:
        columns = self._columns()
        line = meter.line(values, columns=columns, bar=self._bar)
        if final:
            self.write([line])
        elif line != self._drawn:
            # Filled to the margin, so that what others print meanwhile starts on the next line.
            _send(self._stream, _ERASE + line + " " * (columns - width(line)))
            self._drawn = line

    def _columns(self) -> int:
        with suppress(OSError, ValueError):
            return os.get_terminal_size(self._stream.fileno()).columns or 80
        return 80


class Notebook:
    """The meter is an output that is updated in place, which needs no widgets and is saved."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._display_id = ""
        self._cell = None
        self._drawn = ""

    def write(self, lines: Sequence[str]) -> None:
        _send(sys.stdout, _joined(lines))  # a notebook paints standard error red

    def draw(self, meter: Meter, values: Sequence[str], *, final: bool) -> None:
        line = meter.line(values, columns=120, bar=_BLOCKS)
        if line == self._drawn:
            return
        same_cell = self._cell == self._shell.execution_count
        if not same_cell:
            self._display_id, self._cell = os.urandom(16).hex(), self._shell.execution_count
        self._shell.display_pub.publish(
            {"text/plain": line}, transient={"display_id": self._display_id}, update=same_cell
        )
        self._drawn = line


def _joined(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _encoding(stream: TextIO) -> str:
    return getattr(stream, "encoding", None) or "utf-8"


def _send(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    is_real = stream is sys.__stderr__
    data = text.encode(_encoding(stream), "backslashreplace")
    with suppress(OSError, ValueError):  # its reader is gone, so there is nobody to tell
        if is_real:
            # Past the stream's lock. Held during a fork, it would hang the loader's worker; held
            # on a full pipe, it would hang the training thread's own prints and Python's exit.
            while data:
                data = data[os.write(stream.fileno(), data) :]
        else:
            stream.write(data.decode(_encoding(stream)))
            stream.flush()
