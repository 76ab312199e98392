"""The three places that the console can write to: a terminal, a file or pipe, and a notebook."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar, Protocol, TextIO

from traincore_console._progress_bar import ProgressBar
from traincore_console._text import width

_BLOCKS = " ▏▎▍▌▋▊▉█"
_ERASE = "\r\x1b[K"


class ConsoleOutput(Protocol):
    """A place to show permanent lines and a progress bar."""

    def write(self, lines: Sequence[str]) -> None:
        """Write permanent lines."""

    def draw(self, bar: ProgressBar, values: Sequence[str], *, final: bool) -> None:
        """Update the progress bar. A `final` one stays visible."""


def choose_output(interval: float) -> ConsoleOutput:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(shell := ipython.get_ipython(), "kernel"):
        return NotebookOutput(shell)
    with suppress(AttributeError, ValueError):  # there may be no stream, or a closed one
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return TerminalOutput(sys.stderr)
    return FileOutput(sys.stderr, interval)


class FileOutput:
    """A file or a pipe, where the bar becomes a plain line every `interval` seconds."""

    def __init__(self, stream: TextIO, interval: float) -> None:
        self._stream = stream
        self._interval = interval
        self._due = 0.0
        self._drawn = ""

    def write(self, lines: Sequence[str]) -> None:
        _write(self._stream, _joined(lines))

    def draw(self, bar: ProgressBar, values: Sequence[str], *, final: bool) -> None:
        if final or (time.monotonic() >= self._due and bar.position and bar.position.batches):
            line = bar.line(values, columns=300, characters=None)
            if line != self._drawn:
                self.write([line])
                self._drawn, self._due = line, time.monotonic() + self._interval


class TerminalOutput:
    """A terminal, where the bar is redrawn in place on the last line."""

    # The consoles of all the runs in this process share that line, so this is a class attribute.
    _last_line_is_bar: ClassVar[bool] = False

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._bar_characters = _BLOCKS if _encoding(stream).lower().startswith("utf") else " #"
        self._drawn = ""

    def write(self, lines: Sequence[str]) -> None:
        _write(self._stream, (_ERASE if self._last_line_is_bar else "") + _joined(lines))
        TerminalOutput._last_line_is_bar = False

    def draw(self, bar: ProgressBar, values: Sequence[str], *, final: bool) -> None:
        columns = self._columns()
        line = bar.line(values, columns=columns, characters=self._bar_characters)
        if final:
            self.write([line])
        elif line != self._drawn or not self._last_line_is_bar:
            # The bar is padded to the full width, so that the script's prints start on a new line.
            _write(self._stream, _ERASE + line + " " * (columns - width(line)))
            self._drawn, TerminalOutput._last_line_is_bar = line, True

    def _columns(self) -> int:
        with suppress(OSError, ValueError):
            return os.get_terminal_size(self._stream.fileno()).columns or 80
        return 80


class NotebookOutput:
    """A notebook, where the bar is a cell output that is updated in place, with no widgets."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._display_id = ""
        self._cell = None
        self._drawn = ""

    def write(self, lines: Sequence[str]) -> None:
        _write(sys.stdout, _joined(lines))  # a notebook shows standard error in red

    def draw(self, bar: ProgressBar, values: Sequence[str], *, final: bool) -> None:
        line = bar.line(values, columns=120, characters=_BLOCKS)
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


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    is_real = stream is sys.__stderr__
    data = text.encode(_encoding(stream), "backslashreplace")
    with suppress(OSError, ValueError):  # the pipe's reader is gone, or the stream is closed
        if is_real:
            # `os.write` avoids the stream's lock. If that were held during a fork, the loader's
            # worker would hang. If it were held on a full pipe, the script's own prints would.
            while data:
                data = data[os.write(stream.fileno(), data) :]
        else:
            stream.write(data.decode(_encoding(stream)))
            stream.flush()
