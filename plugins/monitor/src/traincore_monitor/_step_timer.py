"""Splits a step's time into waiting for data and computing."""

from time import perf_counter


class StepTimer:
    """Times the loop's body, and the wait for each batch.

    Evaluations, saves and the code between passes count as neither. A wait that includes one of
    those is dropped, and the mean of the other waits is used in its place.
    """

    def __init__(self) -> None:
        self._waiting_since: float | None = None
        self._busy_since = self._paused_at = self._busy_in_step = 0.0
        self._start_window()

    def start_batch(self, *, starts_pass: bool) -> None:
        self._busy_since = perf_counter()
        self._batches += 1
        if starts_pass:
            self._busy_in_step = 0.0  # drops the time of a step that was left with `break`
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

    def take_means(self) -> dict[str, float]:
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
