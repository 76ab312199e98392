"""Where a step's time goes: waiting for data, or computing."""

from time import perf_counter


class Pace:
    """Evaluations, saves and the code between passes count as neither.

    A wait that holds any of those cannot be told from them, so the other waits stand in for it.
    """

    def __init__(self) -> None:
        self._waiting_since: float | None = None
        self._busy_since = self._paused_at = self._busy_in_step = 0.0
        self._start_window()

    def start_batch(self, *, opens_pass: bool) -> None:
        self._busy_since = perf_counter()
        self._batches += 1
        if opens_pass:
            self._busy_in_step = 0.0  # of a step that was left with `break`
        elif self._waiting_since is not None:
            self._waited += self._busy_since - self._waiting_since
            self._waits += 1

    def end_batch(self) -> None:
        self._waiting_since = perf_counter()
        self._busy_in_step += self._waiting_since - self._busy_since

    def end_step(self) -> None:
        self._steps += 1
        self._busy += self._busy_in_step
        self._busy_in_step = 0.0

    def start_wait(self) -> None:
        self._waiting_since = perf_counter()

    def drop_wait(self) -> None:
        self._waiting_since = None

    def pause(self) -> None:
        self._paused_at = perf_counter()

    def resume(self) -> None:
        self._busy_since += perf_counter() - self._paused_at

    def take(self) -> dict[str, float]:
        """The means over the steps since the last call."""
        seconds = {"compute_seconds": self._busy / self._steps}
        if self._waits:
            seconds["data_seconds"] = self._waited / self._waits * self._batches / self._steps
        self._start_window()
        total = sum(seconds.values())
        return {"steps_per_second": 1 / total, **seconds} if total else seconds

    def _start_window(self) -> None:
        self._steps = self._batches = self._waits = 0
        self._busy = self._waited = 0.0
