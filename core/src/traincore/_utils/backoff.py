"""Growing pauses between the tries of a call that keeps failing."""


class Backoff:
    """Pauses that start at `first` seconds and grow by `factor`, up to `longest`.

    It never sleeps: the caller waits, in a way that the end of the run can cut short. It has no
    jitter, so it draws from no random generator.
    """

    def __init__(self, first: float, longest: float, factor: float = 2.0) -> None:
        self._first, self._longest, self._factor = min(first, longest), longest, factor
        self.pause = self._first
        """What `next_pause` will return."""

    def next_pause(self) -> float:
        """Return the seconds to wait now, and make the following pause longer."""
        pause, self.pause = self.pause, min(self.pause * self._factor, self._longest)
        return pause

    def reset(self) -> None:
        """Go back to the first pause, as after a success."""
        self.pause = self._first
