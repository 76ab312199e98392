"""The text of the progress bar."""

from collections.abc import Sequence
from dataclasses import replace

from tqdm import tqdm

from traincore import PassEnded, PassStarted, Progress
from traincore_console._text import printable, width

PassEvent = PassStarted | Progress | PassEnded


class ProgressBar:
    """Shows the innermost pass, or the last training pass while no pass is open.

    A loop that counts steps keeps its one bar, and an evaluation inside it is a note on it.
    """

    def __init__(self) -> None:
        self._starts: dict[str, PassEvent] = {}
        self._training: PassEvent | None = None
        self._inner: PassEvent | None = None
        self._first_training: PassEvent | None = None
        self._steps_per_second: float | None = None
        self.position: PassEvent | None = None

    @property
    def counts_steps(self) -> bool:
        """Whether the latest training loop has no epochs."""
        return self._training is not None and self._training.in_step_loop

    def update(self, event: PassEvent) -> None:
        if isinstance(event, PassStarted) or event.phase not in self._starts:
            self._starts[event.phase] = event
        if event.phase == "train":
            self._training, self._first_training = event, self._first_training or event
        if isinstance(event, Progress):
            self._steps_per_second = event.steps_per_second
        has_ended = isinstance(event, PassEnded)
        is_inner = event.in_step_loop and event.phase != "train" and self.counts_steps
        if is_inner and self._training is not None:
            # Only the innermost pass reports progress, so the step tells where the loop is.
            first = self._starts["train"]
            done = first.batches + event.step - first.step
            self._training = replace(self._training, batches=done, time=event.time)
        self._inner = event if is_inner and not has_ended else None
        self.position = (self._training or event) if has_ended or is_inner else event

    def line(self, values: Sequence[str], *, columns: int, characters: str | None) -> str:
        """The progress, and as many of `values` as fit. With no `characters` it has no graphic."""
        if (now := self.position) is None:
            return ""
        start = self._starts[now.phase]
        # A loader's `len` may be wrong.
        total = now.length if now.length and now.batches <= now.length else 0
        count = "{n}/{total}" if total else "{n}"
        if total and characters:
            count = "{percentage:3.0f}%|{bar:10}| " + count
        times = self._times_of_run(now) or ("{elapsed}<{remaining}" if total else "{elapsed}")
        epochs = f"/{now.epochs - 1}" if now.epochs else ""
        label = f"epoch {now.epoch}{epochs} " * (not self.counts_steps) + printable(now.phase)

        def format_progress(timing: str) -> str:
            # Only tqdm's formatter is used. A tqdm instance would start a thread, and would write
            # while holding locks, which would deadlock a loader's worker forked at that moment.
            progress = tqdm.format_meter(
                now.batches,
                total,
                max(now.time - start.time, 0),
                initial=start.batches,
                ascii=characters or False,
                bar_format=f"{count} [{timing}]",
            )
            return f"{label} {progress}"

        values = values if now.phase == "train" else ()
        if (inner := self._inner) is not None:
            of = f"/{inner.length}" if inner.length else ""
            done = f" {inner.batches}{of}" if inner.batches or inner.length else ""
            values = [f"({printable(inner.phase)}{done})", *values]
        line = "  ".join([format_progress(times + ", {rate_fmt}"), *values])
        if width(line) > columns:
            line = format_progress(times)
            for value in values:
                if width(longer := f"{line}  {value}") > columns:
                    break
                line = longer
        while width(line) > columns:
            line = line[:-1]
        return line

    def _times_of_run(self, now: PassEvent) -> str | None:
        """The time so far and the time left of the whole run, if its last step is known."""
        first = self._first_training
        if now.phase != "train" or first is None or now.total_steps is None:
            return None
        elapsed = max(now.time - first.time, 0)
        speed = self._steps_per_second or (elapsed and (now.step - first.step) / elapsed)
        left = tqdm.format_interval(max(now.total_steps - now.step, 0) / speed) if speed else "?"
        return f"{tqdm.format_interval(elapsed)}<{left}"
