"""Keeps the panes on the Visdom server equal to the plugin's own copies.

A pane is always sent whole, so a retry or a resume cannot duplicate a point. Each `send` ends with
the status pane, which holds a new random revision. If the server later shows another revision, it
has restarted, and every pane is sent again.
"""

import uuid
from collections.abc import Callable

import traincore
from traincore_visdom._client import Pane, TooLargeError, VisdomClient
from traincore_visdom._media import text_pane

_MAX_MEDIA_BYTES = 64 << 20  # sent media are kept up to this size, for a server restart


class PaneSync:
    """Holds a run's panes, and sends those that changed since the last `send`."""

    def __init__(self, client: VisdomClient, status_id: str) -> None:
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
        self.mark_changed(pane_id)

    def mark_changed(self, pane_id: str) -> None:
        """Note that the pane has changed."""
        self._unsent.add(pane_id)

    def is_full(self) -> bool:
        """Whether the unsent media exceed the memory limit, and so should be sent now."""
        waiting = (size for pane_id, size in self._media_bytes.items() if pane_id in self._unsent)
        return sum(waiting) > _MAX_MEDIA_BYTES

    def send(self, status: str) -> None:
        """Bring the server up to date. After an error, the next call sends it all again."""
        shown = self._client.read(self._status_id)
        if not (self._revision and self._revision in str(shown)):
            self._unsent.update(self._renderers)
        elif not self._unsent and status == self._status:
            return
        if shown is None:
            self._draw_status(status)  # Visdom lays panes out in the order of their creation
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
            # A retry would fail too, and would block all the other panes.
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
        excess = sum(self._media_bytes.values()) - _MAX_MEDIA_BYTES
        while excess > 0:
            oldest = next(iter(self._media_bytes))
            excess -= self._media_bytes.pop(oldest)
            del self._renderers[oldest]
