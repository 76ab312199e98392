"""The sink, which decides what is shown and when."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import traincore
from traincore import (
    Alert,
    CheckpointSaved,
    ConfigError,
    Event,
    Outcome,
    Record,
    ResumeChecked,
    SinkInfo,
    hookimpl,
    is_evaluation,
    join_name,
    option,
)
from traincore_console import _lines
from traincore_console._line_limiter import LineLimiter
from traincore_console._metric_names import matches
from traincore_console._metric_summary import MetricSummary, add_record
from traincore_console._outputs import choose_output
from traincore_console._progress_bar import PassEvent, ProgressBar
from traincore_console._save_costs import SaveCosts
from traincore_console._smoothing import BarValue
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

    @property
    def kept_media_types(self) -> tuple[type[traincore.Media], ...]:
        return (traincore.Text, traincore.Table) if self.max_lines else ()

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
        self._save_costs = SaveCosts()
        self._bar = ProgressBar()
        self._averages: dict[str, BarValue | None] = {}  # None for a name that is not shown
        self._summaries: dict[str, MetricSummary] = {}
        # Each kind has its own limit, so that many of one kind cannot hide the others.
        self._results, self._media = LineLimiter("results"), LineLimiter("texts and tables")
        self._alerts = LineLimiter("alerts")
        self._output = choose_output(self.interval)
        self._output.write(_lines.opening(info))
        for record in info.history(skip_train=True):
            self._add_to_summaries(record)
        self._last_number = info.cut
        return info.cut

    @hookimpl
    def write_records(self, records: Sequence[Record]) -> None:
        lines = []
        for record in records:
            if record.phase == "train":
                self._add_to_averages(record)
            else:
                self._add_to_summaries(record)
                lines += self._result_lines(record)
            if record.media and self.max_lines:
                lines += self._media_lines(record)
        self._last_number = records[-1].number
        if lines:
            self._output.write(lines)

    @hookimpl
    def handle_event(self, event: Event) -> None:
        if isinstance(event, PassEvent):
            self._bar.update(event)
        elif isinstance(event, CheckpointSaved):
            self._save_costs.add(event.checkpoint)
        elif isinstance(event, ResumeChecked):
            self._output.write(_lines.resume_check(event))
        elif isinstance(event, Alert) and (
            lines := self._alerts.allow(lambda: _lines.alert(event, by_step=self._bar.counts_steps))
        ):
            self._output.write(lines)

    @hookimpl
    def flush_sink(self) -> None:
        self._draw(final=False)

    @hookimpl
    def close_sink(self, outcome: Outcome) -> None:
        # The summary also covers any records that were not delivered before the close.
        for record in self._info.history(self._last_number, sys.maxsize):
            self._add_to_summaries(record)
        self._draw(final=True)
        limiters = self._results, self._media, self._alerts
        dropped = [line for limiter in limiters for line in limiter.report_dropped()]
        seconds = time.monotonic() - self._started
        summary = _lines.summary(outcome, seconds, self._summaries, by_step=self._bar.counts_steps)
        self._output.write(dropped + self._save_costs.lines(seconds) + summary)

    def _wants(self, name: str) -> bool:
        return matches(self.keys, name, join_name("train", name), join_name("epoch", name))

    def _add_to_averages(self, record: Record) -> None:
        averages = self._averages
        for name, value in record.scalars.items():
            if name not in averages:
                averages[name] = BarValue(name, self.smoothing) if self._wants(name) else None
            if average := averages[name]:
                average.add(value)

    def _add_to_summaries(self, record: Record) -> None:
        if is_evaluation(record.phase):
            add_record(self._summaries, record)

    def _result_lines(self, record: Record) -> list[str]:
        values, by_step = record.scalars, self._bar.counts_steps
        is_epoch = record.phase == "epoch"
        if is_epoch:
            # A step loop's "epoch" is the whole loop, whose training means say little.
            hidden = self._averages if by_step else {}
            values = {k: v for k, v in values.items() if self._wants(k) and k not in hidden}
        if not values and (by_step or not is_epoch):
            return []
        return self._results.allow(partial(_lines.result, record, values, by_step=by_step))

    def _media_lines(self, record: Record) -> list[str]:
        lines = partial(_lines.media, max_lines=self.max_lines, by_step=self._bar.counts_steps)
        return [
            line
            for name, value in record.media.items()
            if isinstance(value, traincore.Text | traincore.Table)
            for line in self._media.allow(partial(lines, record, name))
        ]

    def _draw(self, *, final: bool) -> None:
        if self._bar.position:
            values = [f"{printable(n)} {number(a.value)}" for n, a in self._averages.items() if a]
            self._output.draw(self._bar, values, final=final)
