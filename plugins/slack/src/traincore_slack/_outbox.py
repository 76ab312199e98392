"""What is still to be sent, and when. It holds one message of each kind, so it cannot grow."""

import time
from collections.abc import Callable

import traincore
from traincore_slack._alerts import Alerts
from traincore_slack._channels import (
    RateLimitedError,
    RefusedError,
    SlackError,
    Thread,
    UnreachableError,
    Webhook,
)
from traincore_slack._story import Message, Story

_TIMEOUT = 10.0
_SPACING = 1.0  # Slack takes about one message a second
_LONGEST_PAUSE = 60.0
_CLOSING_PAUSE = 0.25
_CLOSING_TRIES = 3
_AMPLE_TIME = 15.0


class Outbox:
    def __init__(
        self, channel: Webhook | Thread, story: Story, progress_every: float | None
    ) -> None:
        self._channel, self._story, self._progress_every = channel, story, progress_every
        self._started = story.is_past
        self._alerts = Alerts()
        self._last_progress = time.monotonic()
        self._next_request = self._next_alerts = self._limited_until = 0.0
        self._alert_pause = self._failure_pause = _SPACING
        self._troubled = False

    def add(self, alert: traincore.Alert) -> None:
        if not self._alerts.count and time.monotonic() > self._next_alerts + self._alert_pause:
            self._alert_pause = _SPACING  # any flood is over
        self._alerts.add(alert)

    def send_due(self) -> None:
        """Make one request at most."""
        now = time.monotonic()
        if now < max(self._next_request, self._limited_until):
            return
        try:
            if not self._started:
                self._send("start", self._story.start(), _TIMEOUT)
            elif self._alerts.count and now >= self._next_alerts:
                self._send("alerts", self._story.alerts(self._alerts), _TIMEOUT)
            elif self._progress_every and now >= self._last_progress + self._progress_every:
                self._send("status", self._story.progress(), _TIMEOUT)
        except RateLimitedError:
            pass
        except UnreachableError:
            self._next_request = time.monotonic() + self._failure_pause
            self._failure_pause = min(2 * self._failure_pause, _LONGEST_PAUSE)
            raise

    def send_rest(self, outcome: traincore.Outcome, time_left: Callable[[], float]) -> None:
        """Send what waits, in order. When time is short, or Slack is unwell, the end goes first."""
        end = self._story.end(outcome)
        waiting = {"start": self._story.start()} if not self._started else {}
        if self._alerts.count:
            waiting["alerts"] = self._story.alerts(self._alerts)
        waiting["end"] = end
        failures = 0
        refusal = None
        while waiting:
            # Nobody knows how long a scheduler will wait.
            hurried = outcome == "interrupted" or self._troubled or time_left() < _AMPLE_TIME
            kind = "end" if hurried and "end" in waiting else next(iter(waiting))
            if kind == "end":
                waiting.pop("start", None)  # old news
                if self._channel.has_status:
                    waiting["status"] = end
            try:
                self._wait_for_limit(time_left())
                self._send(kind, waiting[kind], min(_TIMEOUT, max(0.8 * time_left(), 0.01)))
            except RateLimitedError:
                continue
            except UnreachableError as error:
                if (failures := failures + 1) == _CLOSING_TRIES or time_left() < 2 * _CLOSING_PAUSE:
                    raise SlackError(f"{error}; not sent: {', '.join(waiting)}") from None
                time.sleep(_CLOSING_PAUSE)
                continue
            except RefusedError as error:
                refusal = error
            del waiting[kind]
        if refusal:
            raise refusal

    def _wait_for_limit(self, time_left: float) -> None:
        wait = max(self._limited_until - time.monotonic(), 0)
        if wait >= time_left:
            raise SlackError("the last messages were not sent: there was no time to wait for Slack")
        time.sleep(wait)

    def _send(self, kind: str, message: Message, timeout: float) -> None:
        self._troubled = True
        try:
            self._channel.send(kind, message, timeout)
        except RateLimitedError as error:
            self._limited_until = time.monotonic() + error.wait
            raise
        except RefusedError:
            self._done_with(kind)
            raise
        self._done_with(kind)

    def _done_with(self, kind: str) -> None:
        now = time.monotonic()
        self._troubled, self._failure_pause = False, _SPACING
        self._next_request = now + _SPACING
        if kind == "start":
            self._started = True
        elif kind == "status":
            self._last_progress = now
        elif kind == "alerts":
            self._alerts = Alerts()
            self._next_alerts = now + self._alert_pause
            self._alert_pause = min(4 * self._alert_pause, _LONGEST_PAUSE)
