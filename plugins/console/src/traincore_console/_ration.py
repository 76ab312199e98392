"""A bound on how fast lines are written."""

import time
from collections.abc import Callable

_AT_ONCE = 1000
_A_SECOND = 2


class Ration:
    """Lets a burst of lines through, then a trickle, and says how much it held back."""

    def __init__(self, what: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._what = what
        self._clock = clock
        self._left: float = _AT_ONCE
        self._time = clock()
        self._skipped = 0

    def admit(self, spell: Callable[[], list[str]]) -> list[str]:
        now = self._clock()
        self._left = min(self._left + (now - self._time) * _A_SECOND, _AT_ONCE)
        self._time = now
        if self._left < 1:
            self._skipped += 1
            return []
        lines = self.report() + spell()
        self._left -= len(lines)
        return lines

    def report(self) -> list[str]:
        skipped, self._skipped = self._skipped, 0
        return [f"({self._what} that came too fast to show: {skipped})"] if skipped else []
