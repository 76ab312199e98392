"""The text of the messages: start, progress, alerts and outcome."""

import time
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import traincore
from traincore_slack._alerts import AlertBatch
from traincore_slack._markup import SECTION_SIZE, Block, code, message, plain
from traincore_slack._metrics import Mode, ReportedMetrics, ReportedValue

Message = dict[str, Any]
_MAX_ITEMS = 12
_ITEM_SIZE = 100
_SHORTEST_ALERT = 300
_TRACEBACK_LINES = 20


class MessageComposer:
    """Follows the run's records and events, and builds each message from them."""

    def __init__(
        self, info: traincore.SinkInfo, hparams: Sequence[str], modes: Mapping[str, Mode]
    ) -> None:
        self.is_replay = info.replaying
        self._metrics = ReportedMetrics(modes)
        self._info = info
        self._began = time.monotonic()
        self._step = info.resumed_from.step if info.resumed_from else 0
        self._epoch = info.resumed_from.epoch if info.resumed_from else 0
        self._fraction_of_epochs = 0.0
        flat = traincore.flatten_hparams(info.hparams)
        chosen = {name: None for glob in hparams for name in flat if fnmatchcase(name, glob)}
        self._hparams = _listing([f"{name}={flat[name]}" for name in chosen], ", ")

    def add_records(self, records: Sequence[traincore.Record]) -> None:
        self._metrics.add(records)
        self._advance_to(records[-1].step, records[-1].epoch)

    def add_event(self, event: traincore.Event) -> None:
        self._advance_to(event.step, event.epoch)
        passes = (traincore.PassStarted, traincore.Progress, traincore.PassEnded)
        if isinstance(event, passes) and event.phase == "train" and event.epochs:
            within = event.batches / event.length if event.length else 0
            self._fraction_of_epochs = (event.epoch + within) / event.epochs

    def start(self) -> Message:
        info = self._info
        if info.resumed_from:
            headline = f"resumed from step {info.resumed_from.step} (attempt {info.attempt})"
        else:
            headline = "started" if info.attempt == 1 else f"started again (attempt {info.attempt})"
        return self._message("▶️", headline, *self._hparams)

    def progress(self) -> Message:
        fraction = max(
            self._fraction_of_epochs, self._step / (self._info.max_steps or float("inf"))
        )
        done = f" ({min(fraction, 1):.0%})" if fraction else ""
        headline = f"is at step {self._step}, epoch {self._epoch}{done} after {self._elapsed()}"
        latest = [
            f"{name} {_format_number(value)}" for name, value in self._metrics.latest().items()
        ]
        return self._message("⏳", headline, *_listing(latest, ", "), *self._hparams)

    def alerts(self, alerts: AlertBatch) -> Message:
        lines = alerts.lines()
        size = max(SECTION_SIZE // len(lines), _SHORTEST_ALERT)
        title = f"🔔 {self._info.name} has " + (
            "an alert" if alerts.count == 1 else f"{alerts.count} alerts"
        )
        return message(f"{title}. {lines[0]}", plain(title), *(plain(it, size) for it in lines))

    def end(self, outcome: traincore.Outcome) -> Message:
        when = "(replayed)" if self.is_replay else f"after {self._elapsed()}"
        where = f"at step {outcome.step} {when}"
        if self._info.resumed and self._metrics.first_time:
            where += f" ({_format_duration(time.time() - self._metrics.first_time)} since it began)"
        advice = plain(
            f"The same command resumes from the checkpoint at step {outcome.checkpoint.step}."
            if outcome.checkpoint
            else "There is no checkpoint to resume from."
        )
        saved = [] if self.is_replay else [advice]  # a replay does not know the checkpoints
        if outcome == "failed":
            lines = (outcome.traceback or "").splitlines()[-_TRACEBACK_LINES:]
            trace = [code("\n".join(lines))] if lines else []
            return self._message("❌", f"failed {where}: {outcome.reason}", *trace, *saved)
        if outcome == "interrupted":
            by_ctrl_c = outcome.reason in ("SIGINT", "KeyboardInterrupt")
            verb = "interrupted" if by_ctrl_c else "preempted"
            return self._message("⏸️", f"was {verb} by {outcome.reason} {where}", *saved)
        best = _listing([_format_metric(*item) for item in self._metrics.best().items()], "\n")
        reason = f", stopped early: {outcome.reason}" if outcome == "stopped" else ""
        return self._message("✅", f"finished {where}{reason}", *best, *self._hparams)

    def _advance_to(self, step: int, epoch: int) -> None:
        self._step, self._epoch = max((self._step, self._epoch), (step, epoch))

    def _message(self, emoji: str, headline: str, *details: Block) -> Message:
        title = f"{emoji} {self._info.name} {headline}"
        return message(title, plain(title), *details)

    def _elapsed(self) -> str:
        return _format_duration(time.monotonic() - self._began)


def _listing(items: Sequence[str], separator: str) -> list[Block]:
    """A block that lists the first items, or no block if there are none."""
    whole = map(traincore.redact, items[:_MAX_ITEMS])
    shown = [item if len(item) <= _ITEM_SIZE else f"{item[:_ITEM_SIZE]}…" for item in whole]
    if len(items) > _MAX_ITEMS:
        shown.append(f"and {len(items) - _MAX_ITEMS} more")
    return [plain(separator.join(shown))] if shown else []


def _format_metric(name: str, reported: ReportedValue) -> str:
    kind = "best" if reported.is_best else "last"
    where = f"epoch {reported.epoch}, step {reported.step}"
    return f"{kind} {name} {_format_number(reported.value)} ({where})"


def _format_number(value: float) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
