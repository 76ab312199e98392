"""Asking a live run to save or to stop, and waiting until it has. This imports no torch."""

import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from traincore._folder.inbox import ANSWER, SAVE, STOP, Inbox, training_threads
from traincore._folder.run_file import has_writer, read_run
from traincore._types.checkpoints import Checkpoint
from traincore._types.errors import CheckpointError, ConfigError, TraincoreError
from traincore._types.events import Outcome

T = TypeVar("T")
PAUSE = 0.05  # seconds between two looks at the folder
TIME_TO_CLOSE = 120


class WaitTimeoutError(TraincoreError, TimeoutError):
    """The run did not do in time what it was asked."""


def save(folder: str | os.PathLike[str], *, timeout: float | None = None) -> Checkpoint:
    """Have the live run in a folder save at its next boundary, and wait for the commit.

    Call it from another process, on any machine that shares the folder. Raises `ConfigError` if
    no run is live there, and `TimeoutError` after `timeout` seconds.
    """
    attempt = LiveAttempt(folder, timeout, instead="run.request_checkpoint()")

    def answer(request: Path) -> dict[str, Any] | None:
        has_ended = attempt.has_ended()  # first, because it may answer just before it ends
        if (found := attempt.inbox.answer_to(request)) is None and has_ended:
            outcome = attempt.outcome()
            return {"error": f"it ended as {outcome} at step {outcome.step} before a boundary"}
        return found

    fields = attempt.ask(SAVE, answer)
    if "error" in fields:
        raise CheckpointError(f"The run in {attempt.folder} did not save: {fields['error']}.")
    fields.update(path=attempt.folder / fields["path"], kept_for=tuple(fields["kept_for"]))
    return Checkpoint(**fields)


def stop(folder: str | os.PathLike[str], *, timeout: float | None = None) -> Outcome:
    """Have the live run in a folder save and stop at its next boundary, and wait for its end.

    It is used like `save`. The result is `stopped`, unless the run ended in another way first,
    and has its `step` and `reason`.
    """
    attempt = LiveAttempt(folder, timeout, instead="run.request_stop()")
    return attempt.ask(STOP, lambda _: attempt.outcome() if attempt.has_ended() else None)


class LiveAttempt:
    """The attempt that is running in a folder, as another process sees it."""

    def __init__(self, folder: str | os.PathLike[str], timeout: float | None, instead: str) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise ConfigError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}.")
        self.folder = Path(folder).expanduser().absolute()
        self.inbox = Inbox(self.folder)
        self._timeout = math.inf if timeout is None else timeout
        self._closing_since = math.inf
        run = read_run(self.folder)
        if run.status != "running" or not run.attempts:
            hint = " If it is just starting, try again." if has_writer(self.folder) else ""
            raise ConfigError(f"No run is live in {self.folder}: its status is {run.status}.{hint}")
        self._number = run.attempts[-1]["number"]
        if training_threads.get(self.folder.resolve()) == threading.get_ident():
            raise ConfigError(f"A run cannot wait for itself. In its own loop, call {instead}.")
        if not self.inbox.is_open(self._number):
            raise ConfigError(
                f"The run in {self.folder} takes no requests: it is ending, or was started with an "
                "older traincore. SIGTERM makes such a run save and leave."
            )

    def ask(self, kind: str, result_of: Callable[[Path], T | None]) -> T:
        """Post a request and wait for its result. It is withdrawn if the wait ends early."""
        deadline = time.monotonic() + self._timeout
        request = self.inbox.post(kind, attempt=self._number)
        try:
            while (result := result_of(request)) is None:
                if time.monotonic() > deadline:
                    raise WaitTimeoutError(
                        f"The run in {self.folder} did not {kind[1:]} within {self._timeout:g} "
                        "seconds. The request is withdrawn, unless the run has begun to act on it."
                    )
                time.sleep(PAUSE)
            return result
        finally:
            self.inbox.remove(request, request.with_suffix(ANSWER))

    def has_ended(self) -> bool:
        """Whether it has let go of the folder, so that its sinks and its mirror are closed too."""
        if not has_writer(self.folder):
            return True
        if not self.inbox.is_open(self._number):
            self._closing_since = min(self._closing_since, time.monotonic())
            if (last := self._entries()[-1])["number"] != self._number:
                return True
            # A filesystem with no locks cannot tell when it lets go.
            return bool(last["outcome"]) and time.monotonic() > self._closing_since + TIME_TO_CLOSE
        return False

    def outcome(self) -> Outcome:
        entry = next((each for each in self._entries() if each["number"] == self._number), {})
        status = entry.get("outcome") or "killed"
        return Outcome(status, step=entry.get("step", 0), reason=entry.get("reason"))

    def _entries(self) -> list[dict[str, Any]]:
        return read_run(self.folder).attempts
