"""A thread that alerts when the training loop stalls."""

import sys
import threading
import traceback
from collections.abc import Callable
from time import monotonic

_INNERMOST_FRAMES = 3
_OUTERMOST_FRAMES = 3


class Watchdog:
    """Alerts once for each stall of the thread that made it, and says where that thread is."""

    def __init__(self, timeout: float, alert: Callable[[str], None]) -> None:
        self._timeout, self._alert = timeout, alert
        self._watched = threading.get_ident()
        self._progress_at = monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="traincore-monitor", daemon=True)
        self._thread.start()

    def note_progress(self) -> None:
        self._progress_at = monotonic()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        reported, pause = None, self._timeout
        while not self._closed.wait(min(pause, threading.TIMEOUT_MAX)):
            progress_at = self._progress_at
            pause = progress_at + self._timeout - monotonic()
            if pause <= 0:
                if progress_at != reported:
                    self._alert(f"No step has finished for {self._timeout:g} s.{self._where()}")
                reported, pause = progress_at, self._timeout

    def _where(self) -> str:
        """The outermost frames, which are the script's, and the innermost, where it is stuck."""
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
