"""The sink's options and hooks."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

import traincore
from traincore import hookimpl, option
from traincore_slack._channels import BotThreadChannel, WebhookChannel
from traincore_slack._messages import MessageComposer
from traincore_slack._sender import MessageSender

_EDIT_INTERVAL = 60.0
_PRINTABLE = re.compile(r"[!-~]+")


@dataclass(kw_only=True)
class Slack:
    """Tells a Slack channel how the run is going."""

    webhook_url: str | None = option(None, help="An incoming webhook's URL.", secret=True)
    token: str | None = option(None, help="A bot token with the scope chat:write.", secret=True)
    channel: str | None = option(None, help="The name or ID of the token's channel.")
    progress_every: float | None = option(
        None,
        help="Seconds between progress reports. By default 60 with a token, none with a webhook.",
        at_least=1,
    )
    best: Mapping[str, Literal["min", "max"]] = option(
        {}, help="The metrics whose best to report, by full name. By default, the evaluations'."
    )
    hparams: Sequence[str] = option(("*",), help="Glob patterns of the hparams to show.")
    api_url: str = option("https://slack.com/api/", help="Where the token is sent.")

    kept_media_types = ()

    def validate(self) -> None:
        if problem := self._problem():
            raise traincore.ConfigError(f"Plugin 'slack' {problem}.")

    @hookimpl
    def open_sink(self, info: traincore.SinkInfo) -> int:
        self._info = info
        self._composer = MessageComposer(info, self.hparams, self.best)
        if self.webhook_url:
            self._sender = MessageSender(
                WebhookChannel(self.webhook_url.strip()), self._composer, self.progress_every
            )
        else:
            assert self.token
            assert self.channel
            thread = BotThreadChannel(
                self.token.strip(), self.channel, self.api_url.strip(), info.folder
            )
            self._sender = MessageSender(
                thread, self._composer, self.progress_every or _EDIT_INTERVAL
            )
        return 0  # ask for the whole history: the best value may be from an earlier attempt

    @hookimpl
    def write_records(self, records: Sequence[traincore.Record]) -> None:
        self._composer.add_records(records)

    @hookimpl
    def handle_event(self, event: traincore.Event) -> None:
        self._composer.add_event(event)
        if isinstance(event, traincore.Alert):
            self._sender.add_alert(event)

    @hookimpl
    def flush_sink(self) -> None:
        if self._info.time_left() is None:  # once the run is closing, `close_sink` does the sending
            self._sender.send_due()

    @hookimpl
    def close_sink(self, outcome: traincore.Outcome) -> None:
        self._sender.send_remaining(outcome, lambda: self._info.time_left() or 0.0)

    def _problem(self) -> str | None:
        """What is wrong with the options. It quotes no value, since any might be a secret."""
        if bool(self.webhook_url) == bool(self.token):
            return (
                "needs a webhook or a token, and not both. Set TRAINCORE_SLACK__WEBHOOK_URL, "
                "or TRAINCORE_SLACK__TOKEN and TRAINCORE_SLACK__CHANNEL"
            )
        if not all(all(traincore.split_name(name)) for name in self.best):
            return "needs full names in 'best', such as 'val/loss'"
        if self.webhook_url:
            if self.channel:
                return "cannot choose a webhook's channel. Remove 'channel', or use a token"
            return _url_problem("webhook_url", self.webhook_url)
        if not re.fullmatch(r"[\w.-]+", (self.token or "").strip(), re.ASCII):
            return "has a 'token' with a space or another stray character. Copy it again"
        if not self.channel:
            return "needs a 'channel' for its token, such as '#training'"
        return _url_problem("api_url", self.api_url)


def _url_problem(name: str, url: str) -> str | None:
    if not _PRINTABLE.fullmatch(url := url.strip()):
        return f"has a space or another stray character in {name!r}. Copy it again"
    try:
        parts = urlsplit(url)
        host = parts.hostname if parts.port != 0 and "@" not in parts.netloc else None
    except ValueError:
        host = None
    if host and (parts.scheme == "https" or (parts.scheme == "http" and _is_loopback(host))):
        return None
    return f"needs {name!r} to be a URL of the form https://HOST/PATH, or http:// on loopback"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
