"""Deciding which message to send and when, within Slack's rate limit and through outages."""

import time
from collections.abc import Callable

import traincore
from traincore_slack._alerts import AlertBatch
from traincore_slack._channels import (
    BotThreadChannel,
    SlackError,
    SlackRateLimitError,
    SlackRefusedError,
    SlackUnreachableError,
    WebhookChannel,
)
from traincore_slack._messages import Message, MessageComposer

_TIMEOUT = 10.0
_SPACING = 1.0  # Slack takes about one message a second
_LONGEST_PAUSE = 60.0
_CLOSING_PAUSE = 0.25
_CLOSING_TRIES = 3
_AMPLE_TIME = 15.0  # with less time left at the end, the outcome is sent first


class MessageSender:
    """Sends the messages that are due. At most one of each kind waits, so memory is bounded."""

    def __init__(
        self,
        channel: WebhookChannel | BotThreadChannel,
        composer: MessageComposer,
        progress_every: float | None,
    ) -> None:
        self._channel, self._composer, self._progress_every = channel, composer, progress_every
        self._started = composer.is_replay
        self._alerts = AlertBatch()
        self._last_progress = time.monotonic()
        self._next_request = self._next_alerts = self._limited_until = 0.0
        self._alert_backoff = traincore.Backoff(_SPACING, _LONGEST_PAUSE, factor=4)
        self._failure_backoff = traincore.Backoff(_SPACING, _LONGEST_PAUSE)
        self._is_failing = False

    def add_alert(self, alert: traincore.Alert) -> None:
        quiet_for = time.monotonic() - self._next_alerts
        if not self._alerts.count and quiet_for > self._alert_backoff.pause:
            self._alert_backoff.reset()
        self._alerts.add(alert)

    def send_due(self) -> None:
        """Send the most urgent message that is due, if the rate limit and the backoff allow it."""
        now = time.monotonic()
        if now < max(self._next_request, self._limited_until):
            return
        try:
            if not self._started:
                self._send("start", self._composer.start(), _TIMEOUT)
            elif self._alerts.count and now >= self._next_alerts:
                self._send("alerts", self._composer.alerts(self._alerts), _TIMEOUT)
            elif self._progress_every and now >= self._last_progress + self._progress_every:
                self._send("status", self._composer.progress(), _TIMEOUT)
        except SlackRateLimitError:
            pass
        except SlackUnreachableError:
            self._next_request = time.monotonic() + self._failure_backoff.next_pause()
            raise

    def send_remaining(self, outcome: traincore.Outcome, time_left: Callable[[], float]) -> None:
        """Send all that waits. The outcome goes first if time is short or Slack is failing."""
        end = self._composer.end(outcome)
        waiting = {"start": self._composer.start()} if not self._started else {}
        if self._alerts.count:
            waiting["alerts"] = self._composer.alerts(self._alerts)
        waiting["end"] = end
        failures = 0
        refusal = None
        while waiting:
            # After a signal, the scheduler may kill the job at any moment.
            hurried = outcome == "interrupted" or self._is_failing or time_left() < _AMPLE_TIME
            kind = "end" if hurried and "end" in waiting else next(iter(waiting))
            if kind == "end":
                waiting.pop("start", None)  # it would now arrive after the outcome
                if self._channel.has_status:
                    waiting["status"] = end
            try:
                self._wait_for_rate_limit(time_left())
                self._send(kind, waiting[kind], min(_TIMEOUT, max(0.8 * time_left(), 0.01)))
            except SlackRateLimitError:
                continue
            except SlackUnreachableError as error:
                if (failures := failures + 1) == _CLOSING_TRIES or time_left() < 2 * _CLOSING_PAUSE:
                    raise SlackError(f"{error}; not sent: {', '.join(waiting)}") from None
                time.sleep(_CLOSING_PAUSE)
                continue
            except SlackRefusedError as error:
                refusal = error
            del waiting[kind]
        if refusal:
            raise refusal

    def _wait_for_rate_limit(self, time_left: float) -> None:
        wait = max(self._limited_until - time.monotonic(), 0)
        if wait >= time_left:
            raise SlackError("the last messages were not sent: there was no time to wait for Slack")
        time.sleep(wait)

    def _send(self, kind: str, message: Message, timeout: float) -> None:
        self._is_failing = True
        try:
            self._channel.send(kind, message, timeout)
        except SlackRateLimitError as error:
            self._limited_until = time.monotonic() + error.wait
            raise
        except SlackRefusedError:
            self._done_with(kind)
            raise
        self._done_with(kind)

    def _done_with(self, kind: str) -> None:
        """Stop waiting to send this kind of message: Slack has taken it or refused it."""
        now = time.monotonic()
        self._is_failing = False
        self._failure_backoff.reset()
        self._next_request = now + _SPACING
        if kind == "start":
            self._started = True
        elif kind == "status":
            self._last_progress = now
        elif kind == "alerts":
            self._alerts = AlertBatch()
            self._next_alerts = now + self._alert_backoff.next_pause()
