"""The folder through which other processes reach a run, from any machine that shares its disk.

Each message is a file that appears whole, so neither side takes a lock. A request to save or stop
has the attempt's number in its name, and no other attempt acts on it. A report is for any attempt.
"""

import json
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from traincore._types.errors import ConfigError
from traincore._utils.files import write_atomically

FOLDER = ".inbox"
SAVE, STOP, REPORT, ANSWER = ".save", ".stop", ".report", ".answer"
_OPEN = ".open"
_ATTEMPT = "attempt-"

training_threads: dict[Path, int] = {}
"""The thread of each run that is open in this process, by its resolved folder."""


class Inbox:
    """The messages in one run's folder."""

    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / FOLDER

    def messages(self, kind: str = "", attempt: int | None = None) -> list[Path]:
        """Oldest first. Unlike a look-up by name, a listing is never stale on NFS."""
        try:
            names = os.listdir(self.path)  # noqa: PTH208 (a live run calls this every second)
        except (FileNotFoundError, NotADirectoryError):
            return []
        start = "" if attempt is None else _prefix(attempt)
        wanted = (name for name in names if name.startswith(start) and name.endswith(kind))
        return [self.path / name for name in sorted(wanted) if not name.startswith(".")]

    def post(self, kind: str, fields: object = None, attempt: int | None = None) -> Path:
        start = "" if attempt is None else _prefix(attempt)
        message = self.path / f"{start}{time.time_ns()}-{uuid.uuid4().hex[:8]}{kind}"
        try:
            while True:
                with suppress(FileExistsError):
                    self.path.mkdir()
                try:
                    write_atomically(message, json.dumps(fields).encode(), durable=kind == REPORT)
                except FileNotFoundError:
                    if self.path.is_symlink():
                        raise
                    continue  # another process has just removed the empty folder
                return message
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {self.path}: {error}. Act as a user who may write to the run."
            ) from error

    def is_for(self, message: Path, attempt: int) -> bool:
        return message.name.startswith(_prefix(attempt))

    def answer(self, request: Path, fields: dict[str, Any]) -> None:
        """Answer a request, unless its sender has withdrawn it."""
        with suppress(OSError):
            if request.exists():
                data = json.dumps(fields).encode()
                write_atomically(request.with_suffix(ANSWER), data, durable=False)

    def answer_to(self, request: Path) -> dict[str, Any] | None:
        if (answer := request.with_suffix(ANSWER)) not in self.messages(ANSWER):
            return None
        return dict(json.loads(answer.read_bytes()))

    def open(self, attempt: int) -> None:
        """Say that this attempt reads its messages, and drop the requests to earlier ones."""
        self.post(_OPEN, attempt=attempt)
        for message in self.messages():
            if message.name.startswith(_ATTEMPT) and not self.is_for(message, attempt):
                self.remove(message)

    def is_open(self, attempt: int) -> bool:
        return bool(self.messages(_OPEN, attempt))

    def close(self) -> None:
        """Say that no attempt reads its messages. The folder must be locked."""
        self.remove(*self.messages(_OPEN))

    def remove(self, *messages: Path) -> None:
        """The folder goes with its last message."""
        for message in messages:
            with suppress(OSError):
                message.unlink()
        with suppress(OSError):
            self.path.rmdir()


def _prefix(attempt: int) -> str:
    return f"{_ATTEMPT}{attempt:04d}-"
