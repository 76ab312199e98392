"""Keeps the server's panes equal to ours.

A pane is always sent whole, so a retry or a resume cannot double anything. Each round ends with
the status pane, which carries a new revision. A server that shows another revision has restarted,
empty or from an older save, and is sent every pane again.
"""

import uuid
from collections.abc import Callable

import traincore
from traincore_visdom._client import Client, Pane, TooLargeError
from traincore_visdom._media import text_pane

_MOST_MEDIA_BYTES = 64 << 20  # kept after they were sent, in case the server restarts


class Board:
    def __init__(self, client: Client, status_id: str) -> None:
        self._client, self._status_id = client, status_id
        self._renderers: dict[str, Callable[[], Pane]] = {}
        self._media_bytes: dict[str, int] = {}  # oldest first
        self._unsent: set[str] = set()
        self._refused: set[str] = set()
        self._status = self._revision = ""

    def __contains__(self, pane_id: str) -> bool:
        return pane_id == self._status_id or pane_id in self._renderers

    def put(self, pane_id: str, render: Callable[[], Pane], media_bytes: int = 0) -> None:
        """Add or replace a pane. It is rendered only when it is sent."""
        self._renderers[pane_id] = render
        self._media_bytes.pop(pane_id, None)
        if media_bytes:
            self._media_bytes[pane_id] = media_bytes
        self.touch(pane_id)

    def touch(self, pane_id: str) -> None:
        """Note that the pane has changed."""
        self._unsent.add(pane_id)

    def is_full(self) -> bool:
        """Whether the media that wait to be sent should wait no longer."""
        waiting = (size for pane_id, size in self._media_bytes.items() if pane_id in self._unsent)
        return sum(waiting) > _MOST_MEDIA_BYTES

    def send(self, status: str) -> None:
        """Bring the server up to date. After an error, the whole round is still to be sent."""
        shown = self._client.read(self._status_id)
        if not (self._revision and self._revision in str(shown)):
            self._unsent.update(self._renderers)
        elif not self._unsent and status == self._status:
            return
        if shown is None:
            self._draw_status(status)  # panes are laid out in the order that they first came
        for pane_id, render in self._renderers.items():
            if pane_id in self._unsent:
                self._draw(pane_id, render())
        revision = uuid.uuid4().hex
        self._draw_status(status, revision)
        self._status, self._revision = status, revision
        self._unsent.clear()
        self._forget_old_media()

    def _draw(self, pane_id: str, pane: Pane) -> None:
        try:
            self._client.draw(pane_id, pane)
        except TooLargeError as error:
            # Trying again would hold up all the other panes for ever.
            if pane_id not in self._refused:
                self._refused.add(pane_id)
                traincore.warn(
                    f"visdom: {pane['opts']['title']!r} is too large to show. {error} Log less "
                    "under that name, or raise the limit of the proxy in front of the server."
                )

    def _draw_status(self, status: str, revision: str = "") -> None:
        pane = text_pane("run", status)
        pane["data"][0]["content"] += f"<!-- {revision} -->"
        self._client.draw(self._status_id, pane)

    def _forget_old_media(self) -> None:
        excess = sum(self._media_bytes.values()) - _MOST_MEDIA_BYTES
        while excess > 0:
            oldest = next(iter(self._media_bytes))
            excess -= self._media_bytes.pop(oldest)
            del self._renderers[oldest]
