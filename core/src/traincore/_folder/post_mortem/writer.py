"""Writing one attempt's files. None of it is worth failing a run for, so errors are dropped."""

import logging
import re
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from traincore._folder.post_mortem.code_secrets import hide_secrets
from traincore._folder.post_mortem.diff import UncommittedDiff
from traincore._folder.post_mortem.packages import installed_packages
from traincore._folder.provenance import script_folder
from traincore._types.position import Position
from traincore._utils.messages import logger

POST_MORTEM_FOLDER = "post-mortem"
LOG_SIZE = 2**20
_MOST_WAITING = 1000
_LONGEST_MESSAGE = 4000
_REPEAT_INTERVAL = 60.0  # seconds in which a warning is logged once, however many ranks give it
_MOST_TRACEBACKS = 8
_TIME_FOR_GIT = 3.0
_SOURCE_LINE = re.compile(r"^[ |]* {4}(?! *File ).*", re.MULTILINE)


class PostMortem:
    """Notes warnings from now until `held` closes, and writes nothing before `open`."""

    def __init__(self, position: Position, held: ExitStack) -> None:
        self._position, self._held = position, held
        self._waiting: deque[tuple[float, int, str, str]] = deque(maxlen=_MOST_WAITING)
        self._warned_at: dict[str, float] = {}
        self._tracebacks = 0
        self._lock = threading.Lock()
        # A handler would switch off logging's last resort. Other filters may hold a warning back.
        logger.filters.insert(0, self._note_warning)
        held.callback(logger.removeFilter, self._note_warning)

    def open(self, run_folder: Path, attempt: int, git: dict[str, Any] | None) -> None:
        self._folder = run_folder.absolute() / POST_MORTEM_FOLDER / f"attempt-{attempt:04d}"
        self._held.callback(self.flush)
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._write("packages.txt", installed_packages())
            if git and git["commit"] and git["dirty"] is not False:
                diff = UncommittedDiff(script_folder(), partial(self._write, "uncommitted.diff"))
                self._held.callback(diff.finish, _TIME_FOR_GIT)

    def note(self, kind: str, text: str) -> None:
        """Any thread may call this, and it touches no disk. `text` must have no secrets."""
        self._waiting.append((time.time(), self._position.step, kind, text[:_LONGEST_MESSAGE]))

    def flush(self) -> None:
        with self._lock, suppress(OSError):
            if not self._waiting:
                return
            path = self._folder / "messages.log"
            if path.exists() and path.stat().st_size > LOG_SIZE:
                path.replace(path.with_name("messages.log.1"))
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                for _ in range(len(self._waiting)):
                    file.write(_line(*self._waiting.popleft()))

    def write_traceback(self, rank: int, text: str | None) -> None:
        if text is not None and (rank == 0 or self._tracebacks < _MOST_TRACEBACKS):
            self._tracebacks += 1
            text = _SOURCE_LINE.sub(lambda it: hide_secrets(it[0], is_python=True), text)
            text = text.encode(errors="backslashreplace").decode()
            self._write(f"traceback-rank-{rank}.txt" if rank else "traceback.txt", text)

    def _write(self, name: str, text: str) -> None:
        with suppress(OSError):
            (self._folder / name).write_bytes(text.encode(errors="surrogateescape"))

    def _note_warning(self, record: logging.LogRecord) -> bool:
        text = record.getMessage().removeprefix("traincore: ")
        is_new = record.created > self._warned_at.get(text, 0) + _REPEAT_INTERVAL
        if is_new and record.levelno >= logging.WARNING:
            if len(self._warned_at) > _MOST_WAITING:
                self._warned_at.clear()
            self._warned_at[text] = record.created
            self.note("warning", text)
        return True


def _line(at: float, step: int, kind: str, text: str) -> str:
    """Later lines of the text are indented, so that none passes for another message."""
    when = datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")
    return f"{when} step {step} {kind}: " + "\n    ".join(text.splitlines()) + "\n"
