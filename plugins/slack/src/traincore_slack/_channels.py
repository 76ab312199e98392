"""The two ways into Slack. Each call is one request: when to try again is the outbox's affair."""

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

_PASSING_ERRORS = ("fatal_error", "internal_error", "request_timeout", "service_unavailable")
_DEFAULT_WAIT = 5.0
_ADVICE = {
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
_UNHEARD = logging.Logger("traincore_slack", logging.CRITICAL + 1)


class SlackError(Exception):
    retry_after = 0  # the core is to go on delivering: the outbox keeps its own pauses


class RefusedError(SlackError):
    """Sending the same again would not help."""


class UnreachableError(SlackError):
    """It may work later."""


class RateLimitedError(SlackError):
    def __init__(self, wait: float) -> None:
        super().__init__(f"Slack asks for a pause of {wait:g} s")
        self.wait = wait


class Webhook:
    """Every message is a new post."""

    has_status = False

    def __init__(self, url: str) -> None:
        self._client = WebhookClient(url, **_quiet())
        _leave_proxies_to_urllib(self._client)

    def send(self, kind: str, message: dict[str, Any], timeout: float) -> None:
        with _request(self._client, timeout):
            response = self._client.send_dict(message)
        # A wrong path is redirected to a web page.
        if response.status_code >= 300 or response.body.lstrip().startswith("<"):
            raise _error(response.status_code, response.body, response.headers)


class Thread:
    """One thread for the run, whose first message is edited to show the status."""

    def __init__(self, token: str, channel: str, api_url: str, folder: Path) -> None:
        self._client = WebClient(token, base_url=api_url, **_quiet())
        _leave_proxies_to_urllib(self._client)
        self._channel = channel
        self._file = folder / "thread.json"
        self._head: dict[str, str] | None = None
        with suppress(OSError, ValueError, LookupError, TypeError):
            saved = json.loads(self._file.read_bytes())[channel]
            self._head = {"channel": saved["channel"], "ts": saved["ts"]}

    @property
    def has_status(self) -> bool:
        return self._head is not None

    def send(self, kind: str, message: dict[str, Any], timeout: float) -> None:
        with _request(self._client, timeout):
            if self._head is None:
                self._lead(kind, message)
            elif kind == "status":
                self._edit(self._head, message)
            else:
                self._client.chat_postMessage(
                    channel=self._head["channel"],
                    thread_ts=self._head["ts"],
                    reply_broadcast=kind != "start",  # one that stays in the thread tells nobody
                    **message,
                )

    def _lead(self, kind: str, message: dict[str, Any]) -> None:
        response = self._client.chat_postMessage(channel=self._channel, **message)
        if kind != "alerts":  # the status would overwrite them
            self._head = {"channel": response["channel"], "ts": response["ts"]}
            with suppress(OSError):  # the next attempt then starts a new thread
                traincore.write_atomically(
                    self._file, json.dumps({self._channel: self._head}).encode()
                )

    def _edit(self, head: Mapping[str, str], message: dict[str, Any]) -> None:
        fields = {name: message[name] for name in ("text", "blocks", "parse", "link_names")}
        try:
            self._client.chat_update(channel=head["channel"], ts=head["ts"], **fields)
        except SlackApiError as error:
            if _code(error) not in ("message_not_found", "cant_update_message"):
                raise
            self._head = None  # deleted, or another app's
            self._lead("status", message)


def _quiet() -> dict[str, Any]:
    # The SDK's retries sleep with no limit, and take their jitter from the user's `random`.
    return {"retry_handlers": [], "logger": _UNHEARD}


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
        text = getattr(cause, "strerror", None) or type(cause).__name__  # never quotes the request
        raise UnreachableError(f"Slack cannot be reached ({text})") from None


def _code(error: SlackApiError) -> str:
    data = error.response.data
    return str(data.get("error")) if isinstance(data, dict) else ""


def _error(status: int, code: str, headers: Mapping[str, Any]) -> SlackError:
    code = code if re.fullmatch(r"[a-z_]{1,40}", code) else ""  # a page may quote the secret
    if status == HTTPStatus.TOO_MANY_REQUESTS or code == "ratelimited":
        return RateLimitedError(_retry_after(headers))
    answer = f"HTTP {status} {code}".strip()
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or code in _PASSING_ERRORS:
        return UnreachableError(f"Slack is failing ({answer})")
    return RefusedError(f"Slack refused a message ({answer}). {_ADVICE.get(code, '')}".rstrip(". "))


def _retry_after(headers: Mapping[str, Any]) -> float:
    for name, value in headers.items():
        with suppress(ValueError):
            if name.lower() == "retry-after" and 0 <= float(value) < math.inf:
                return max(float(value), 1)
    return _DEFAULT_WAIT
