"""A thread that notices when the loop stands still."""

import sys
import threading
import traceback
from collections.abc import Callable
from time import monotonic

_INNERMOST_FRAMES = 3
_OUTERMOST_FRAMES = 3


class Watchdog:
    """Alerts once for each stall of the thread that made it, and says where that thread is."""

    def __init__(self, patience: float, alert: Callable[[str], None]) -> None:
        self._patience, self._alert = patience, alert
        self._watched = threading.get_ident()
        self._fed_at = monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="traincore-monitor", daemon=True)
        self._thread.start()

    def feed(self) -> None:
        self._fed_at = monotonic()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        reported, pause = None, self._patience
        while not self._closed.wait(min(pause, threading.TIMEOUT_MAX)):
            fed_at = self._fed_at
            pause = fed_at + self._patience - monotonic()
            if pause <= 0:
                if fed_at != reported:
                    self._alert(f"No step has finished for {self._patience:g} s.{self._where()}")
                reported, pause = fed_at, self._patience

    def _where(self) -> str:
        """The script's own lines are outermost, and what it waits for is innermost."""
        frame = sys._current_frames().get(self._watched)
        if frame is None:
            return ""
        lines = [
            f"{each.f_code.co_filename}:{line} in {each.f_code.co_name}"
            for each, line in traceback.walk_stack(frame)
        ][::-1]
        if len(lines) > _OUTERMOST_FRAMES + _INNERMOST_FRAMES + 1:
            lines[_OUTERMOST_FRAMES:-_INNERMOST_FRAMES] = ["..."]
        return "\n  ".join([" The script is at:", *lines])
