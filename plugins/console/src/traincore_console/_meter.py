"""The line that says how far a pass has come."""

from collections.abc import Sequence

from tqdm import tqdm

from traincore import PassEnded, PassStarted, Progress
from traincore_console._text import printable, width

PassEvent = PassStarted | Progress | PassEnded


class Meter:
    """Follows the innermost pass. Between passes it rests on the last training pass."""

    def __init__(self) -> None:
        self._starts: dict[str, PassEvent] = {}
        self._training: PassEvent | None = None
        self.position: PassEvent | None = None

    def follow(self, event: PassEvent) -> None:
        if isinstance(event, PassStarted) or event.phase not in self._starts:
            self._starts[event.phase] = event
        if event.phase == "train":
            self._training = event
        self.position = (self._training or event) if isinstance(event, PassEnded) else event

    def line(self, values: Sequence[str], *, columns: int, bar: str | None) -> str:
        """The pass with as many whole values as fit. `bar` is the characters to draw one with."""
        if (now := self.position) is None:
            return ""
        start = self._starts[now.phase]
        # An iterable's length may be untrue.
        total = now.length if now.length and now.batches <= now.length else 0
        count = "{n}/{total}" if total else "{n}"
        if total and bar:
            count = "{percentage:3.0f}%|{bar:10}| " + count
        times = "{elapsed}<{remaining}" if total else "{elapsed}"
        epochs = f"/{now.epochs - 1}" if now.epochs else ""

        def spell(timing: str) -> str:
            # Only tqdm's formatter: an instance would start a thread, make a multiprocessing lock
            # and write under locks that a loader's forked worker could inherit while held.
            meter = tqdm.format_meter(
                now.batches,
                total,
                max(now.time - start.time, 0),
                initial=start.batches,
                ascii=bar or False,
                bar_format=f"{count} [{timing}]",
            )
            return f"epoch {now.epoch}{epochs} {printable(now.phase)} {meter}"

        values = values if now.phase == "train" else ()
        line = "  ".join([spell(times + ", {rate_fmt}"), *values])
        if width(line) > columns:
            line = spell(times)
            for value in values:
                if width(longer := f"{line}  {value}") > columns:
                    break
                line = longer
        while width(line) > columns:
            line = line[:-1]
        return line
