"""Holding traincore's messages back while nobody reads standard error.

A write to a full pipe or a paused terminal blocks with `logging`'s lock held. That would stop the
thread that warns, then every thread that logs, and at last the interpreter's exit.
"""

import logging
import os
import select
import threading
from collections import deque

_STANDARD_ERROR = 2
_PATIENCE = 0.5  # seconds for a slow reader to make room
_MOST_HELD = 1000


class HoldWhileBlocked(logging.Filter):
    """A logger's filter. A thread logs what it held, in order, once standard error has room."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self._logger = logger
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._held: deque[logging.LogRecord] = deque(maxlen=_MOST_HELD)
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # a signal's handler may warn

    def filter(self, record: logging.LogRecord) -> bool:
        if threading.current_thread() is self._thread:
            return True
        if self._thread is None and _has_room(_PATIENCE):
            return True
        with self._lock:
            self._held.append(record)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._log_held, name="traincore-messages", daemon=True
                )
                self._thread.start()
        return False

    def _log_held(self) -> None:
        while True:
            with self._lock:
                if not self._held:
                    self._thread = None
                    return
                record = self._held.popleft()
            _has_room(timeout=None)
            self._logger.handle(record)


def _has_room(timeout: float | None) -> bool:
    try:
        return bool(select.select([], [_STANDARD_ERROR], [], timeout)[1])
    except OSError:  # it is closed, so a write fails at once
        return True
