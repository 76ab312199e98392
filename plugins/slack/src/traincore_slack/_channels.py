"""Posting to Slack by a webhook or a bot token. Nothing here retries: the sender does that."""

import json
import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any

from slack_sdk import WebClient, WebhookClient
from slack_sdk.errors import SlackApiError

import traincore

_TRANSIENT_ERRORS = ("fatal_error", "internal_error", "request_timeout", "service_unavailable")
_MIGRATION_ERRORS = ("org_login_required", "team_added_to_org")  # while it joins an organization
_RATE_ERRORS = ("rate_limited", "ratelimited")
_DEFAULT_WAIT = 5.0
_FIXES = {
    "channel_is_archived": "Choose another channel.",
    "channel_not_found": "Check the channel, and invite the app to it.",
    "invalid_auth": "Check the token.",
    "invalid_token": "Check the webhook's URL.",
    "is_archived": "Choose another channel.",
    "missing_scope": "Give the app the scope chat:write.",
    "no_service": "The webhook is wrong or was removed. Make a new one.",
    "not_in_channel": "Invite the app to the channel.",
}

# The SDK would log every failed request to the user's terminal.
_SILENT_LOGGER = logging.Logger("traincore_slack", logging.CRITICAL + 1)


class SlackError(Exception):
    """A message was not posted."""

    retry_after = 0  # the core should not pause, because the sender has its own backoff


class SlackRefusedError(SlackError):
    """Slack refused the message, and sending it again would not help."""


class SlackUnreachableError(SlackError):
    """Slack is down or cannot be reached. The message may go through later."""


class SlackRateLimitError(SlackError):
    """Slack accepts no request for the next `wait` seconds."""

    def __init__(self, wait: float) -> None:
        super().__init__(f"Slack asks for a pause of {wait:g} s")
        self.wait = wait


class WebhookChannel:
    """Posts by an incoming webhook. Every message is a new post."""

    has_status = False

    def __init__(self, url: str) -> None:
        self._client = WebhookClient(url, **_client_options())
        _leave_proxies_to_urllib(self._client)

    def send(self, kind: str, message: dict[str, Any], timeout: float) -> None:
        with _request(self._client, timeout):
            response = self._client.send_dict(message)
        # Slack redirects a wrong path to a web page.
        if response.status_code >= 300 or response.body.lstrip().startswith("<"):
            raise _error(response.status_code, response.body, response.headers)


class BotThreadChannel:
    """Posts by a bot token, in one thread for the run. Its first message shows the status."""

    def __init__(self, token: str, channel: str, api_url: str, folder: Path) -> None:
        self._client = WebClient(token, base_url=api_url, **_client_options())
        _leave_proxies_to_urllib(self._client)
        self._channel = channel
        self._file = folder / "thread.json"
        self._parent: dict[str, str] | None = None
        with suppress(OSError, ValueError, LookupError, TypeError):
            saved = json.loads(self._file.read_bytes())[channel]
            self._parent = {"channel": saved["channel"], "ts": saved["ts"]}

    @property
    def has_status(self) -> bool:
        return self._parent is not None

    def send(self, kind: str, message: dict[str, Any], timeout: float) -> None:
        with _request(self._client, timeout):
            if self._parent is None:
                self._start_thread(kind, message)
            elif kind == "status":
                self._edit(self._parent, message)
            else:
                self._client.chat_postMessage(
                    channel=self._parent["channel"],
                    thread_ts=self._parent["ts"],
                    reply_broadcast=kind != "start",  # a plain reply notifies nobody
                    **message,
                )

    def _start_thread(self, kind: str, message: dict[str, Any]) -> None:
        response = self._client.chat_postMessage(channel=self._channel, **message)
        if kind != "alerts":  # a later status would overwrite the alerts
            self._parent = {"channel": response["channel"], "ts": response["ts"]}
            with suppress(OSError):  # the next attempt then starts a new thread
                traincore.write_atomically(
                    self._file, json.dumps({self._channel: self._parent}).encode()
                )

    def _edit(self, parent: Mapping[str, str], message: dict[str, Any]) -> None:
        fields = {name: message[name] for name in ("text", "blocks", "parse", "link_names")}
        try:
            self._client.chat_update(channel=parent["channel"], ts=parent["ts"], **fields)
        except SlackApiError as error:
            if _code(error) not in ("message_not_found", "cant_update_message"):
                raise
            self._parent = None  # it was deleted, or another app posted it
            self._start_thread("status", message)


def _client_options() -> dict[str, Any]:
    # The SDK's retries sleep with no limit, and take their jitter from the user's `random`.
    return {"retry_handlers": [], "logger": _SILENT_LOGGER}


def _leave_proxies_to_urllib(client: WebClient | WebhookClient) -> None:
    client.proxy = None  # the SDK reads HTTPS_PROXY, but not NO_PROXY


@contextmanager
def _request(client: WebClient | WebhookClient, timeout: float) -> Iterator[None]:
    client.timeout = timeout  # type: ignore[assignment]
    try:
        yield
    except SlackApiError as error:
        raise _error(error.response.status_code, _code(error), error.response.headers) from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        text = getattr(cause, "strerror", None) or type(cause).__name__  # str() could quote the URL
        raise SlackUnreachableError(f"Slack cannot be reached ({text})") from None


def _code(error: SlackApiError) -> str:
    data = error.response.data
    return str(data.get("error")) if isinstance(data, dict) else ""


def _error(status: int, code: str, headers: Mapping[str, Any]) -> SlackError:
    code = code if re.fullmatch(r"[a-z_]{1,40}", code) else ""  # an error page may quote a secret
    if status == HTTPStatus.TOO_MANY_REQUESTS or code in _RATE_ERRORS:
        return SlackRateLimitError(_retry_after(headers))
    answer = f"HTTP {status} {code}".strip()
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or code in _TRANSIENT_ERRORS:
        return SlackUnreachableError(f"Slack is failing ({answer})")
    if code in _MIGRATION_ERRORS:
        return SlackUnreachableError(f"Slack is moving the workspace ({answer})")
    return SlackRefusedError(
        f"Slack refused a message ({answer}). {_FIXES.get(code, '')}".rstrip(". ")
    )


def _retry_after(headers: Mapping[str, Any]) -> float:
    for name, value in headers.items():
        with suppress(ValueError):
            if name.lower() == "retry-after" and 0 <= float(value) < math.inf:
                return max(float(value), 1)
    return _DEFAULT_WAIT
