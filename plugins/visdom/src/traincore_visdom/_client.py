"""A client for Visdom's HTTP protocol, which works with servers 0.2.4 and 0.3.

The `visdom` package is not used: plain pip cannot install it on Python 3.11, it waits for ever on
a hung server, and it returns HTTP errors as if they were answers.
"""

import hashlib
import json
import ssl
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

TIMEOUT = 5.0  # seconds
_SLOWEST_UPLOAD = 100_000  # bytes a second
_NOT_LOGGED_IN = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED)  # 0.2.4 and 0.3

Pane = dict[str, Any]
"""The `data`, `layout` and `opts` of a request that draws a pane."""


class VisdomError(Exception):
    """The server could not be reached, or did not do as it was asked."""


class TooLargeError(VisdomError):
    """The server or a proxy refused a request for its size, so a retry would fail too."""


class Login(NamedTuple):
    """The credentials for a server that requires a login."""

    username: str
    password: str


class VisdomClient:
    """Reads and writes the panes of one environment on one server. Every call is safe to retry."""

    def __init__(
        self, url: str, env: str, login: Login | None, time_left: Callable[[], float | None]
    ) -> None:
        self._url, self._env, self._login, self._time_left = url, env, login, time_left
        self._address = urlsplit(url)
        self._tls = ssl.create_default_context() if self._address.scheme == "https" else None
        self._headers = {"Content-Type": "application/json"}

    def list_panes(self) -> list[str]:
        self._call(f"env/{self._env}")  # creates it: 0.2.4 cannot list a missing environment
        return list(self._call_for_object("win_data", win=None))

    def read(self, pane_id: str) -> Any:
        """The pane's content, or None if there is no such pane."""
        if self._call("win_exists", win=pane_id) != "true":
            return None
        return self._call_for_object("win_data", win=pane_id).get("content")

    def draw(self, pane_id: str, pane: Pane) -> None:
        """Create the pane, or replace it.

        Appending is no cheaper: for each append, 0.2.4 copies and compares the whole pane, which
        takes 23 ms at 1,000 points where replacing it takes 3.
        """
        if self._call("events", win=pane_id, **pane) != pane_id:
            raise self._not_visdom()

    def close(self, pane_id: str) -> None:
        self._call("close", win=pane_id)

    def save(self) -> None:
        """Have the server write the environment to its disk, which 0.2.4 does only on request."""
        self._call("save", data=[self._env])

    def _call_for_object(self, route: str, **fields: Any) -> dict[str, Any]:
        try:
            reply = json.loads(self._call(route, **fields))
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            raise self._not_visdom()
        return reply

    def _call(self, route: str, **fields: Any) -> str:
        request = {"eid": self._env, **fields}
        status, reply = self._post(route, request)
        if status in _NOT_LOGGED_IN:
            self._log_in()
            status, reply = self._post(route, request)
        if status != HTTPStatus.OK:
            too_large = status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE
            raise (TooLargeError if too_large else VisdomError)(
                f"The Visdom server at {self._url} answered /{route} with status {status}."
            )
        return reply

    def _log_in(self) -> None:
        if self._login is None:
            raise VisdomError(
                f"The Visdom server at {self._url} seems to want a login. "
                "Set the options 'username' and 'password'."
            )
        digest = hashlib.sha256(self._login.password.encode(errors="surrogateescape")).hexdigest()
        status, _ = self._post("", {"username": self._login.username, "password": digest})
        if status != HTTPStatus.OK:
            raise VisdomError(
                f"The Visdom server at {self._url} refused the login, with status {status}. "
                "Check the options 'username' and 'password'."
            )

    def _post(self, route: str, request: dict[str, Any]) -> tuple[int, str]:
        # 0.2.4 would accept a bare NaN, and the browser could then not show the pane.
        body = json.dumps(request, allow_nan=False, separators=(",", ":")).encode()
        path = f"{self._address.path.rstrip('/')}/{route}"
        try:
            with closing(self._connect(TIMEOUT + len(body) / _SLOWEST_UPLOAD)) as connection:
                connection.request("POST", path, body, self._headers)
                response = connection.getresponse()
                reply = response.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise VisdomError(
                f"No answer from a Visdom server at {self._url} ({error}). "
                "Start one there, or set the option 'url'."
            ) from error
        if cookies := response.headers.get_all("Set-Cookie"):
            self._headers["Cookie"] = "; ".join(cookie.partition(";")[0] for cookie in cookies)
        return response.status, reply

    def _connect(self, timeout: float) -> HTTPConnection:
        if (time_left := self._time_left()) is not None:
            timeout = min(timeout, max(time_left, 0.1))
        if self._tls:
            return HTTPSConnection(self._address.netloc, timeout=timeout, context=self._tls)
        return HTTPConnection(self._address.netloc, timeout=timeout)

    def _not_visdom(self) -> VisdomError:
        return VisdomError(f"{self._url} does not answer as Visdom does. Check the option 'url'.")
