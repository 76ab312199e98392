"""Limits how fast the console writes lines, so that logging in a loop cannot flood it."""

import time
from collections.abc import Callable

_BURST_LINES = 1000
_LINES_PER_SECOND = 2


class LineLimiter:
    """A token bucket for one kind of message. It counts the messages that it drops."""

    def __init__(self, kind: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._kind = kind
        self._clock = clock
        self._tokens: float = _BURST_LINES
        self._time = clock()
        self._dropped = 0

    def allow(self, make_lines: Callable[[], list[str]]) -> list[str]:
        """Return one message's lines, or none if it is over the limit."""
        now = self._clock()
        self._tokens = min(self._tokens + (now - self._time) * _LINES_PER_SECOND, _BURST_LINES)
        self._time = now
        if self._tokens < 1:
            self._dropped += 1
            return []
        lines = self.report_dropped() + make_lines()
        self._tokens -= len(lines)
        return lines

    def report_dropped(self) -> list[str]:
        """A line that counts the messages dropped since the last such line, if there are any."""
        dropped, self._dropped = self._dropped, 0
        return [f"({self._kind} that came too fast to show: {dropped})"] if dropped else []
