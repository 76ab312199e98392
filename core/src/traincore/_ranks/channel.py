"""The thread that talks to the other ranks.

Every rank's channel takes part in the same endless series of rounds, whatever its training thread
is doing. So no collective is ever left half entered, and an alert or a failure always gets through.

Training threads count sync points: each step's boundary is one, and so is each exchange. All ranks
pass the same sync points in the same order.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from traincore._ranks.merger import Item, RecordMerger, has_arrived, to_plain
from traincore._ranks.transport import GlooTransport, ranks_of_process
from traincore._signals import SignalHandler
from traincore._types.events import Event
from traincore._types.position import Position
from traincore._utils.messages import describe

T = TypeVar("T")
TICK = 0.25
_BROKEN = "the link between the ranks broke, so one has died or hangs"
_DEVICE_POLL = 0.002
_TIME_TO_FOLLOW = 2.0  # seconds for rank 0 to leave too, before it is taken to be in a collective


class RankChannel:
    """Sends this rank's messages and records in rounds, and receives those of the others."""

    def __init__(
        self,
        position: Position,
        signals: SignalHandler,
        timeout: float,
        receive: Callable[[str, int, Any], None],
    ) -> None:
        self.changed = threading.Condition()
        """Notified after each round."""
        self.sync_point = 0
        """How many sync points this rank has passed."""
        self.slowest_sync_point = 0
        self.most_steps = 0
        """How many steps the rank that is furthest has begun."""
        self.close_reason: str | None = None
        """Why the channel is closed, once it is."""
        self.is_broken = False
        """Whether that is because a rank has died or hangs."""
        self.items: deque[Item] = deque()
        self.merger: RecordMerger | None = None
        self._rank = ranks_of_process()[0]
        self._position = position
        self._signals = signals
        self._receive = receive
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._transport = GlooTransport(timeout)
        self._for_all: deque[tuple[str, Any]] = deque()
        self._for_rank_zero: deque[tuple[str, Any]] = deque()
        self._send_before: float = 0  # set by the training thread
        self._ready_before = 0
        self._next_tick, self._sync_point_at_tick = 0.0, 0
        self._is_eager = False
        self._has_left = self._has_rank_zero_left = self._is_disconnecting = False
        self._wakeup = threading.Event()
        self._thread = threading.Thread(target=self._run, name="traincore-ranks", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, topic: str, value: object, *, to_all: bool = True) -> None:
        (self._for_all if to_all else self._for_rank_zero).append((topic, value))
        self._wakeup.set()

    def advance(self) -> None:
        self.sync_point += 1
        self._wakeup.set()

    def set_eager(self, is_eager: bool) -> None:
        """An eager channel does not pause between rounds."""
        self._is_eager = is_eager
        self._wakeup.set()

    def send_all_records(self) -> None:
        """Send the current sync point's records in the round that reports it as passed."""
        self._send_before = self.sync_point + 1

    def leave(self, reason: str) -> None:
        """Close the channel for all ranks. Empty rounds go on until one of them disconnects."""
        self._send_before, self._has_left = math.inf, True
        self.send("leave", reason)
        with self.changed:
            self.changed.wait_for(lambda: self.close_reason is not None, self._timeout)

    def disconnect(self, timeout: float) -> None:
        """End the rounds. Any rank but 0 first waits up to `timeout` for rank 0 to do so."""
        try:
            if self._rank:
                self._thread.join(min(timeout, _TIME_TO_FOLLOW))
                if self._has_rank_zero_left:
                    self._thread.join(min(timeout, threading.TIMEOUT_MAX))
        finally:
            self._is_disconnecting = True
            self._wakeup.set()
        self._thread.join(self._timeout)
        if not self._thread.is_alive():
            self._transport.close()

    def _run(self) -> None:
        if not self._run_rounds():
            self._transport.close()  # only some ranks see a dead one, and this tells the rest

    def _run_rounds(self) -> bool:
        """Returns whether the link stayed whole until a rank disconnected."""
        try:
            while not (close_reason := self._round()):
                # A rank that is ahead waits inside the next round, to get messages at once.
                if self.slowest_sync_point >= self.sync_point and not self._is_eager:
                    self._wakeup.wait(TICK)
        except Exception as error:
            self.is_broken = True
            self._close(f"{_BROKEN} ({describe(error)})")
            return False
        self._close(close_reason)
        with suppress(RuntimeError):  # a rank has died, so there is nothing to wait for
            while not self._empty_round():
                if self._rank == 0:  # the others wait inside the next round
                    self._wakeup.wait(TICK)
            self._transport.round([], [], [])  # no rank may close while others still read
            return True
        return False

    def _close(self, reason: str) -> None:
        try:
            if self.merger is not None:
                self.merger.release(math.inf)
        finally:  # `leave` waits for the reason, and a commit for "ended"
            with self.changed:
                self.close_reason = reason
                self.changed.notify_all()
            self._receive("ended", self._rank, reason)

    def _empty_round(self) -> bool:
        """Returns whether any rank disconnects."""
        self._wakeup.clear()
        flags = [int(self._rank == 0 and self._has_left), int(self._is_disconnecting)]
        maxima = self._transport.round(flags, [], []).maxima
        self._has_rank_zero_left = bool(maxima[0])
        return bool(maxima[1])

    def _round(self) -> str | None:
        """Returns why a rank leaves, if one does."""
        self._wakeup.clear()
        # The sync point is read first, so its messages go out in this round at the latest.
        sync_point, steps = self.sync_point, self._position.steps_begun
        for_all, for_rank_zero = _drain(self._for_all), _drain(self._for_rank_zero)
        sent_before = self._take_records(sync_point, for_rank_zero)
        if sent_before < (needed := self._send_before) <= sync_point:
            # An exchange is not passed until its records are sent, and they are still on a device.
            sync_point = int(needed) - 1
            time.sleep(_DEVICE_POLL)
        numbers = [-sync_point, -sent_before, steps, self._signals.received or 0]
        (slowest, all_sent, most_steps, signal), public, private = self._transport.round(
            numbers, for_all, for_rank_zero
        )
        if signal:
            self._signals.receive(signal)
            self._signals.received = signal  # the same exit code, if ranks got different signals
        close_reason = None
        with self.changed:
            for rank, messages in (*enumerate(private), *enumerate(public)):
                for topic, value in messages:
                    if topic == "records" and self.merger is not None:
                        self.merger.add(rank, value)
                    elif topic == "leave":
                        close_reason = close_reason or f"rank {rank} {value}"
                    else:
                        self._receive(topic, rank, value)
            if self.merger is not None:
                self.merger.release(-all_sent)
            self.slowest_sync_point, self.most_steps = -slowest, most_steps
            self.changed.notify_all()
        return close_reason

    def _take_records(self, sync_point: int, for_rank_zero: list[tuple[str, Any]]) -> int:
        """Returns the sync point below which all of this rank's records are now on their way."""
        if time.monotonic() > self._next_tick:
            # Records wait one tick, so that most rounds carry none.
            self._ready_before = self._sync_point_at_tick
            self._next_tick, self._sync_point_at_tick = time.monotonic() + TICK, sync_point
        before, items = max(self._send_before, self._ready_before), []
        while self.items and self.items[0][0] < before:
            # Waiting here, behind a collective that hangs, would keep a failure from the others.
            try:
                if self._rank and not has_arrived(self.items[0][1]):
                    before = self.items[0][0]
                    break
            except RuntimeError:  # the device has failed, which the training thread will report
                self.items.popleft()
            else:
                items.append(self.items.popleft())
        if self.merger is not None:
            self.merger.add(0, items)
        elif drafts := [(at, to_plain(i)) for at, i in items if not isinstance(i, Event)]:
            for_rank_zero.append(("records", drafts))
        return int(min(before, sync_point))


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]
