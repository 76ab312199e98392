"""The sink, which decides what is shown and when."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import traincore
from traincore import Alert, ConfigError, Event, Outcome, Record, SinkInfo, hookimpl, option
from traincore_console import _lines
from traincore_console._meter import Meter, PassEvent
from traincore_console._metrics import Extremes, MovingAverage, is_evaluation, matches, track
from traincore_console._ration import Ration
from traincore_console._screens import choose_screen
from traincore_console._text import number, printable


@dataclass(kw_only=True)
class Console:
    """Shows progress bars, results and a closing summary."""

    keys: Sequence[str] = option(
        ("*",), help="Glob patterns of the training values to show on the bar and the epoch's line."
    )
    smoothing: float = option(
        0.9, help="The weight of the past in the bar's moving averages, from 0 to below 1."
    )
    interval: float = option(
        30.0, help="Seconds between progress lines in a file or pipe.", at_least=0
    )
    max_lines: int = option(
        30, help="The most lines or rows to show of a Text or Table. 0 shows none.", at_least=0
    )

    def validate(self) -> None:
        if not 0 <= self.smoothing < 1:
            raise ConfigError(
                f"Option 'smoothing' of plugin 'console' is {self.smoothing}. It must be at least "
                "0, which shows each step's own value, and below 1, such as 0.9."
            )

    @hookimpl
    def open_sink(self, info: SinkInfo) -> int:
        self._info = info
        self._started = time.monotonic()
        self._meter = Meter()
        self._averages: dict[str, MovingAverage | None] = {}  # None for a name that is not shown
        self._extremes: dict[str, Extremes] = {}
        # Apart, so that a flood of one kind cannot crowd out another.
        self._results, self._media = Ration("results"), Ration("texts and tables")
        self._alerts = Ration("alerts")
        self._screen = choose_screen(self.interval)
        self._screen.write(_lines.opening(info))
        for record in info.history(skip_train=True):
            self._remember(record)
        self._taken = info.cut
        return info.cut

    @hookimpl
    def write_records(self, records: Sequence[Record]) -> None:
        lines = []
        for record in records:
            if record.phase == "train":
                self._smooth(record)
            else:
                self._remember(record)
                lines += self._result_lines(record)
            if record.media and self.max_lines:
                lines += self._media_lines(record)
        self._taken = records[-1].number
        if lines:
            self._screen.write(lines)

    @hookimpl
    def handle_event(self, event: Event) -> None:
        if isinstance(event, PassEvent):
            self._meter.follow(event)
        elif isinstance(event, Alert) and (
            lines := self._alerts.admit(lambda: _lines.alert(event))
        ):
            self._screen.write(lines)

    @hookimpl
    def flush_sink(self) -> None:
        self._draw(final=False)

    @hookimpl
    def close_sink(self, outcome: Outcome) -> None:
        for record in self._info.history(self._taken, sys.maxsize):  # any that were undelivered
            self._remember(record)
        self._draw(final=True)
        skipped = [*self._results.report(), *self._media.report(), *self._alerts.report()]
        seconds = time.monotonic() - self._started
        self._screen.write(skipped + _lines.summary(outcome, seconds, self._extremes))

    def _wants(self, name: str) -> bool:
        return matches(self.keys, name, f"train/{name}", f"epoch/{name}")

    def _smooth(self, record: Record) -> None:
        averages = self._averages
        for name, value in record.scalars.items():
            if name not in averages:
                averages[name] = MovingAverage(self.smoothing) if self._wants(name) else None
            if average := averages[name]:
                average.add(value)

    def _remember(self, record: Record) -> None:
        if is_evaluation(record.phase):
            track(self._extremes, record)

    def _result_lines(self, record: Record) -> list[str]:
        values = record.scalars
        if record.phase == "epoch":
            values = {name: value for name, value in values.items() if self._wants(name)}
        elif not values:
            return []
        return self._results.admit(partial(_lines.result, record, values))

    def _media_lines(self, record: Record) -> list[str]:
        return [
            line
            for name, value in record.media.items()
            if isinstance(value, traincore.Text | traincore.Table)
            for line in self._media.admit(partial(_lines.media, record, name, self.max_lines))
        ]

    def _draw(self, *, final: bool) -> None:
        if self._meter.position:
            values = [f"{printable(n)} {number(a.value)}" for n, a in self._averages.items() if a]
            self._screen.draw(self._meter, values, final=final)
