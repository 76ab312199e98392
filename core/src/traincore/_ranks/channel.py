"""The thread that talks to the other ranks.

Every rank's link takes part in the same endless series of rounds, whatever its training thread is
doing. So no collective is ever left half entered, and news of an alert or a failure always gets
through.

Training threads count beats: each step's boundary is one, and so is each exchange. All ranks pass
the same beats in the same order.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from traincore._ranks.merger import Item, RecordMerger, portable
from traincore._ranks.transport import GlooTransport, ranks_of_process
from traincore._signals import SignalHandler
from traincore._types.events import Event
from traincore._types.position import Position
from traincore._utils.messages import describe

T = TypeVar("T")
TICK = 0.25


class RankChannel:
    def __init__(
        self,
        position: Position,
        signals: SignalHandler,
        timeout: float,
        hear: Callable[[str, int, Any], None],
    ) -> None:
        self.changed = threading.Condition()
        """Notified after each round."""
        self.beat = 0
        """How many beats this rank has passed."""
        self.slowest_beat = 0
        self.most_steps = 0
        """How many steps the rank that is furthest has begun."""
        self.ending: str | None = None
        """Why the link is down, once it is."""
        self.items: deque[Item] = deque()
        self.merger: RecordMerger | None = None
        self._rank = ranks_of_process()[0]
        self._position = position
        self._signals = signals
        self._hear = hear
        self._transport = GlooTransport(timeout)
        self._for_all: deque[tuple[str, Any]] = deque()
        self._for_first: deque[tuple[str, Any]] = deque()
        self._send_before: float = 0  # set by the training thread
        self._ripe_before = 0
        self._next_tick, self._beat_at_tick = 0.0, 0
        self._is_eager = False
        self._news = threading.Event()
        self._thread = threading.Thread(target=self._run, name="traincore-ranks", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, topic: str, value: object, *, to_all: bool = True) -> None:
        (self._for_all if to_all else self._for_first).append((topic, value))
        self._news.set()

    def advance(self) -> None:
        self.beat += 1
        self._news.set()

    def set_eager(self, is_eager: bool) -> None:
        self._is_eager = is_eager
        self._news.set()

    def send_all_records(self) -> None:
        """Have the records of the current beat go out with the round that shows it has passed."""
        self._send_before = self.beat + 1

    def leave(self, reason: str) -> None:
        self._send_before = math.inf
        self.send("leave", reason)
        self._thread.join()
        self._transport.close()

    def _run(self) -> None:
        try:
            while not (ending := self._round()):
                # Waiting inside a round instead, this rank hears the others' news at once.
                if self.slowest_beat >= self.beat and not self._is_eager:
                    self._news.wait(TICK)
            with suppress(RuntimeError):  # so that nobody hangs up while others still read
                self._transport.round([], [], [])
        except Exception as error:
            ending = (
                f"the link between the ranks broke, so one has died or hangs ({describe(error)})"
            )
        if self.merger is not None:
            self.merger.release(math.inf)
        with self.changed:
            self.ending = ending
            self.changed.notify_all()
        self._hear("ended", self._rank, ending)

    def _round(self) -> str | None:
        """Returns why a rank leaves, if one does."""
        self._news.clear()
        # Read in this order, a beat that is reported has its messages in this round or before.
        beat, steps = self.beat, self._position.steps_begun
        for_all, for_first = _drain(self._for_all), _drain(self._for_first)
        sent_before = self._take_records(beat, for_first)
        numbers = [-beat, -sent_before, steps, self._signals.received or 0]
        (slowest, all_sent, most_steps, signal), public, private = self._transport.round(
            numbers, for_all, for_first
        )
        if signal:
            self._signals.receive(signal)
            self._signals.received = signal  # the same exit code, if ranks got different signals
        ending = None
        with self.changed:
            for rank, messages in (*enumerate(private), *enumerate(public)):
                for topic, value in messages:
                    if topic == "records" and self.merger is not None:
                        self.merger.add(rank, value)
                    elif topic == "leave":
                        ending = ending or f"rank {rank} {value}"
                    else:
                        self._hear(topic, rank, value)
            if self.merger is not None:
                self.merger.release(-all_sent)
            self.slowest_beat, self.most_steps = -slowest, most_steps
            self.changed.notify_all()
        return ending

    def _take_records(self, beat: int, for_first: list[tuple[str, Any]]) -> int:
        """Returns the beat below which all of this rank's records are now on their way."""
        if time.monotonic() > self._next_tick:
            # A tick late, when the device has long delivered their values.
            self._ripe_before = self._beat_at_tick
            self._next_tick, self._beat_at_tick = time.monotonic() + TICK, beat
        before, items = max(self._send_before, self._ripe_before), []
        while self.items and self.items[0][0] < before:
            items.append(self.items.popleft())
        if self.merger is not None:
            self.merger.add(0, items)
        elif drafts := [(at, portable(i)) for at, i in items if not isinstance(i, Event)]:
            for_first.append(("records", drafts))
        return int(min(before, beat))


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]
