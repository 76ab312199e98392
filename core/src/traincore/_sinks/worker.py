"""One sink's thread: it delivers from the queue, retries what fails, and keeps to the deadline."""

import json
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from traincore._history.lineage import Span, lineage, shared_length
from traincore._history.reader import JournalReader
from traincore._history.sink_info import SinkInfo
from traincore._plugins.manager import PluginManager
from traincore._plugins.plugin import Plugin
from traincore._sinks.queue import SinkQueue
from traincore._types.errors import HistoryError
from traincore._types.events import Event, Outcome
from traincore._utils.backoff import Backoff
from traincore._utils.messages import describe, warn

FIRST_PAUSE = 0.25
LONGEST_PAUSE = 30.0
_FLUSH_INTERVAL = 1.0
_CURSOR_SIZE = 48
_EVENT_TRIES = 5
_CLOSING_TRIES = 3
_SHARE_KEPT_FOR_CLOSING = 0.25  # of the deadline, so that a slow sink still hears the outcome

T = TypeVar("T")


class _GaveUpError(Exception):
    """The run is closing, and the sink is out of time or tries."""


class SinkWorker:
    """Calls one sink's hooks on a thread of its own, and keeps a cursor of what it has taken."""

    def __init__(
        self,
        manager: PluginManager,
        plugin: Plugin,
        info: SinkInfo,
        spans: list[Span],
        on_error: Callable[[], None],
    ) -> None:
        self.name = plugin.name
        self.takes_events = "handle_event" in plugin.hooks
        self.queue = SinkQueue(JournalReader(info.run_folder, spans), info.cut)
        self.first_error: BaseException | None = None
        self._hooks = manager.sink_hooks(plugin)
        self._takes_columns = partial(manager.takes_columns, plugin)
        self._info = replace(info, time_left=self._time_left)
        self._spans = spans
        self._on_error = on_error
        self._cursor_file = info.folder.with_name(f"{info.folder.name}.json")
        self._ticks, self._ticks_per_round = 0, 1 if self.takes_events else 2
        self._delivered = 0
        self._failures = self._closing_failures = 0
        self._last_error = ""
        self._outcome: Outcome | None = None
        self._deadline = self._last_delivery = math.inf
        self._wakeup, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(
            target=self._run, name=f"traincore-{self.name}", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wakeup.set()

    def tick(self) -> None:
        """The periodic wake-up. A sink that takes no events is woken at every second one.

        Each wake-up costs training most of a millisecond, in cold caches and handing over the GIL.
        """
        self._ticks += 1
        if self._ticks % self._ticks_per_round == 0:
            self.wake()

    def close(self, outcome: Outcome, timeout: float) -> None:
        self._outcome = outcome
        self._deadline = time.monotonic() + timeout
        self._last_delivery = self._deadline - timeout * _SHARE_KEPT_FOR_CLOSING
        self._closing.set()
        self._wakeup.set()

    def join(self) -> bool:
        """Wait until the deadline at most. Returns whether the sink closed."""
        self._thread.join(min(self._time_left() or 0.0, threading.TIMEOUT_MAX))
        return not self._thread.is_alive()

    def summary(self) -> str | None:
        """What went wrong with this sink, if anything did."""
        behind = self.queue.last_number - self._delivered
        lost_media = self.queue.lost_media + self.queue.waiting_media
        problems = {
            "did not close by the deadline (close_timeout)": self._thread.is_alive(),
            f"failed {self._failures} time(s), last with {self._last_error}": self._failures,
            f"is {behind} record(s) behind, and will catch up at the next start": behind > 0,
            f"lost {lost_media} media value(s)": lost_media,
            f"missed {self.queue.lost_events} event(s)": self.queue.lost_events,
        }
        found = [problem for problem, applies in problems.items() if applies]
        return f"sink {self.name!r} {'; '.join(found)}." if found else None

    def _time_left(self) -> float | None:
        return max(self._deadline - time.monotonic(), 0.0) if self._closing.is_set() else None

    def _run(self) -> None:
        try:
            self._retry(self._open)
        except _GaveUpError:
            return
        with suppress(_GaveUpError):
            while not self._closing.is_set():
                self._deliver_round()
                self._wakeup.wait(_FLUSH_INTERVAL * self._ticks_per_round)
                self._wakeup.clear()
            self._deliver_round()
        # Past the deadline the folder is unlocked, so a sink that wakes up late must do no more.
        if self._outcome is not None and self._time_left():
            try:
                self._hooks.close_sink(outcome=self._outcome)
            except BaseException as error:
                self._record_failure(error)

    def _open(self) -> None:
        self._info.folder.mkdir(parents=True, exist_ok=True)
        delivered = self._read_cursor()
        has = self._hooks.open_sink(info=replace(self._info, delivered=delivered))
        if type(has) is int:
            delivered = min(max(has, 0), self._info.cut)
        self._delivered = self.queue.taken = delivered

    def _deliver_round(self) -> None:
        """Deliver what is waiting, for a second at most unless the run is closing, then flush."""
        ends = time.monotonic() + _FLUSH_INTERVAL
        while (delivery := self._retry(self.queue.take)) is not None:
            if isinstance(delivery, Event):
                self._retry(partial(self._hooks.handle_event, event=delivery), _EVENT_TRIES)
            else:
                records = delivery if self._takes_columns() else list(delivery)
                self._retry(partial(self._hooks.write_records, records=records))
                self._delivered = self.queue.taken
                self._write_cursor()
            if time.monotonic() > ends and not self._closing.is_set():
                self._wakeup.set()
                break
        self._retry(self._hooks.flush_sink)

    def _retry(self, call: Callable[[], T], tries: float = math.inf) -> T | None:
        """Repeat a call until it succeeds. After `tries` failures, count it as a lost event."""
        backoff = Backoff(FIRST_PAUSE, LONGEST_PAUSE)
        while time.monotonic() < self._last_delivery and self._closing_failures < _CLOSING_TRIES:
            try:
                return call()
            except BaseException as error:  # even a sink's sys.exit() must not reach training
                self._record_failure(error)
                asked = getattr(error, "retry_after", None)
            tries -= 1
            if tries <= 0:
                self.queue.lost_events += 1
                return None
            if isinstance(asked, int | float) and asked >= 0:
                self._pause(asked)
            elif self._closing.wait(backoff.pause):
                self._pause(FIRST_PAUSE)
            self._closing_failures += self._closing.is_set()
            backoff.next_pause()
        raise _GaveUpError

    def _pause(self, seconds: float) -> None:
        """Wait that long even while closing, or give up if the deadline leaves no room for it."""
        ends = time.monotonic() + seconds
        self._closing.wait(min(seconds, threading.TIMEOUT_MAX))
        if ends > self._last_delivery:
            raise _GaveUpError
        time.sleep(max(ends - time.monotonic(), 0))

    def _record_failure(self, error: BaseException) -> None:
        self._failures += 1
        self._last_error = describe(error)
        if self.first_error is None:
            self.first_error = error
            warn(
                f"sink {self.name!r} failed: {self._last_error}. Training goes on without waiting."
            )
            self._on_error()

    def _write_cursor(self) -> None:
        if self._time_left() != 0:
            cursor = f"[{self._info.attempt}, {self._delivered}]".ljust(_CURSOR_SIZE)
            with suppress(OSError):  # a stale cursor only means that records are sent again
                # One small write in place: a kill cannot tear it, and a rename costs far more.
                descriptor = os.open(self._cursor_file, os.O_WRONLY | os.O_CREAT, 0o666)
                try:
                    os.write(descriptor, cursor.encode())
                finally:
                    os.close(descriptor)

    def _read_cursor(self) -> int:
        try:
            attempt, number = json.loads(self._cursor_file.read_bytes())
            return shared_length(lineage(self._info.run_folder, attempt, number), self._spans)
        except (OSError, ValueError, TypeError, HistoryError):
            return 0
