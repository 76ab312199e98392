"""What the messages say."""

import time
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import traincore
from traincore_slack._alerts import Alerts
from traincore_slack._markup import SECTION_SIZE, Block, code, message, plain
from traincore_slack._scores import Score, Scores

Message = dict[str, Any]
_MAX_ITEMS = 12
_ITEM_SIZE = 100
_SHORTEST_ALERT = 300
_TRACEBACK_LINES = 20


class Story:
    def __init__(
        self, info: traincore.SinkInfo, hparams: Sequence[str], goals: Mapping[str, str]
    ) -> None:
        self.is_past = info.replaying
        self._scores = Scores(goals)
        self._info = info
        self._began = time.monotonic()
        self._step = info.resumed_from.step if info.resumed_from else 0
        self._epoch = info.resumed_from.epoch if info.resumed_from else 0
        self._share_of_epochs = 0.0
        flat = traincore.flatten_hparams(info.hparams)
        chosen = {name: None for glob in hparams for name in flat if fnmatchcase(name, glob)}
        self._hparams = _listing([f"{name}={flat[name]}" for name in chosen], ", ")

    def add(self, records: Sequence[traincore.Record]) -> None:
        self._scores.add(records)
        self._reach(records[-1].step, records[-1].epoch)

    def follow(self, event: traincore.Event) -> None:
        self._reach(event.step, event.epoch)
        passes = (traincore.PassStarted, traincore.Progress, traincore.PassEnded)
        if isinstance(event, passes) and event.phase == "train" and event.epochs:
            within = event.batches / event.length if event.length else 0
            self._share_of_epochs = (event.epoch + within) / event.epochs

    def start(self) -> Message:
        info = self._info
        if info.resumed_from:
            news = f"resumed from step {info.resumed_from.step} (attempt {info.attempt})"
        else:
            news = "started" if info.attempt == 1 else f"started again (attempt {info.attempt})"
        return self._message("▶️", news, *self._hparams)

    def progress(self) -> Message:
        share = max(self._share_of_epochs, self._step / (self._info.max_steps or float("inf")))
        done = f" ({min(share, 1):.0%})" if share else ""
        news = f"is at step {self._step}, epoch {self._epoch}{done} after {self._elapsed()}"
        latest = [f"{name} {_number(value)}" for name, value in self._scores.latest().items()]
        return self._message("⏳", news, *_listing(latest, ", "), *self._hparams)

    def alerts(self, alerts: Alerts) -> Message:
        lines = alerts.lines()
        size = max(SECTION_SIZE // len(lines), _SHORTEST_ALERT)
        title = f"🔔 {self._info.name} has " + (
            "an alert" if alerts.count == 1 else f"{alerts.count} alerts"
        )
        return message(f"{title}. {lines[0]}", plain(title), *(plain(it, size) for it in lines))

    def end(self, outcome: traincore.Outcome) -> Message:
        when = "(replayed)" if self.is_past else f"after {self._elapsed()}"
        where = f"at step {outcome.step} {when}"
        if self._info.resumed and self._scores.first_time:
            where += f" ({_duration(time.time() - self._scores.first_time)} since it began)"
        advice = plain(
            f"The same command resumes from the checkpoint at step {outcome.checkpoint.step}."
            if outcome.checkpoint
            else "There is no checkpoint to resume from."
        )
        saved = [] if self.is_past else [advice]  # a replay does not know the checkpoints
        if outcome == "failed":
            lines = (outcome.traceback or "").splitlines()[-_TRACEBACK_LINES:]
            trace = [code("\n".join(lines))] if lines else []
            return self._message("❌", f"failed {where}: {outcome.reason}", *trace, *saved)
        if outcome == "interrupted":
            by_hand = outcome.reason in ("SIGINT", "KeyboardInterrupt")
            verb = "interrupted" if by_hand else "preempted"
            return self._message("⏸️", f"was {verb} by {outcome.reason} {where}", *saved)
        best = _listing([_score(*item) for item in self._scores.best().items()], "\n")
        reason = f", stopped early: {outcome.reason}" if outcome == "stopped" else ""
        return self._message("✅", f"finished {where}{reason}", *best, *self._hparams)

    def _reach(self, step: int, epoch: int) -> None:
        self._step, self._epoch = max((self._step, self._epoch), (step, epoch))

    def _message(self, sign: str, news: str, *details: Block) -> Message:
        title = f"{sign} {self._info.name} {news}"
        return message(title, plain(title), *details)

    def _elapsed(self) -> str:
        return _duration(time.monotonic() - self._began)


def _listing(items: Sequence[str], separator: str) -> list[Block]:
    """One block, or none for no items."""
    whole = map(traincore.redact, items[:_MAX_ITEMS])
    shown = [item if len(item) <= _ITEM_SIZE else f"{item[:_ITEM_SIZE]}…" for item in whole]
    if len(items) > _MAX_ITEMS:
        shown.append(f"and {len(items) - _MAX_ITEMS} more")
    return [plain(separator.join(shown))] if shown else []


def _score(name: str, score: Score) -> str:
    kind = "best" if score.is_best else "last"
    return f"{kind} {name} {_number(score.value)} (epoch {score.epoch}, step {score.step})"


def _number(value: float) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
