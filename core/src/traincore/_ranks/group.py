"""Collective operations between several ranks, called from their training threads."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar, cast

from traincore._ranks.base import SingleProcess
from traincore._ranks.channel import RankChannel
from traincore._ranks.merger import RecordMerger
from traincore._ranks.transport import ranks_of_process
from traincore._signals import SignalHandler
from traincore._types.errors import RankError
from traincore._types.events import Event
from traincore._types.position import Position
from traincore._utils.messages import logger, warn
from traincore._values.draft import Draft

T = TypeVar("T")

END = "the end of the run"
_WAKE_INTERVAL = 0.2
_SAME_LOOPS = (
    "Every rank must run the same loops, with the same number of training batches. "
    "For an evaluation on one rank alone, pass local=True."
)


class ProcessGroup(SingleProcess):
    """A run's ranks when there are several. A `RankChannel` thread carries its messages."""

    def __init__(self, position: Position, signals: SignalHandler, timeout: float) -> None:
        super().__init__()
        self.rank, self.size = ranks_of_process()
        self.has_exchanged = False
        """Whether there was an exchange since the last step's boundary."""
        self._position = position
        self._signals = signals
        self._timeout = timeout
        self._places: dict[int, dict[int, tuple[str, Any]]] = {}  # by sync point and rank
        self._gathered: dict[int, Any] = {}
        self._requests_at: set[int] = set()
        self._listeners: dict[str, Callable[[int, Any], None]] = {}
        self._warned: set[str] = set()
        self._is_leaving = False
        self._channel = channel = RankChannel(position, signals, timeout, self._receive)
        self.write, self.send_event = self._queue, self._queue
        logger.addFilter(self._warn_once)
        channel.start()

    def connect(self, write: Callable[[Draft], None], send_event: Callable[[Event], None]) -> None:
        self._channel.merger = RecordMerger(write, send_event)

    def exchange(self, place: str, value: T) -> list[T]:
        channel, sync_point = self._channel, self._channel.sync_point
        channel.send("place", (sync_point, place, value))
        channel.send_all_records()
        channel.advance()
        self.has_exchanged = True

        def is_complete() -> bool:
            return (
                channel.slowest_sync_point > sync_point
                or channel.most_steps > self._position.steps_begun
            )

        self._wait(is_complete, place)
        arrivals = self._places.pop(sync_point, {})
        for rank in range(self.size):
            theirs = arrivals[rank][0] if rank in arrivals else "a training step"
            if theirs != place and (rank in arrivals or channel.slowest_sync_point > sync_point):
                raise RankError(
                    f"Rank {self.rank} is at {place}, but rank {rank} is at {theirs}. {_SAME_LOOPS}"
                )
        if len(arrivals) < self.size:
            raise RankError(
                f"Rank {self.rank} is at {place}, but another rank trains on. {_SAME_LOOPS}"
            )
        return [arrivals[rank][1] for rank in range(self.size)]

    def gather(self, place: str, value: T) -> list[T]:
        if self.rank:
            self._channel.send("gathered", value, to_all=False)
        self.exchange(place, None)
        others = [self._gathered.pop(rank) for rank in range(1, self.size) if not self.rank]
        return [value, *others]

    def broadcast(self, place: str, work: Callable[[], T]) -> T:
        return cast(T, self.exchange(place, None if self.rank else work())[0])

    def vote(self, has_request: bool) -> bool:
        """Pass a step's boundary. Returns whether any rank had a request at the one before.

        That vote has had a whole step to arrive, so this does not wait unless ranks drift apart.
        """
        channel, sync_point = self._channel, self._channel.sync_point
        if has_request:
            channel.send("request", sync_point)
        channel.advance()
        if channel.slowest_sync_point < sync_point or channel.close_reason:
            self._wait(
                lambda: channel.slowest_sync_point >= sync_point,
                f"the end of step {self._position.step}",
            )
        if self._requests_at:
            with channel.changed:
                self._requests_at = {at for at in self._requests_at if at >= sync_point - 1}
        return sync_point - 1 in self._requests_at

    def listen(self, topic: str, receive: Callable[[int, Any], None]) -> None:
        self._listeners[topic] = receive

    def post(self, topic: str, value: object, *, to_all: bool = True) -> None:
        self._channel.send(topic, value, to_all=to_all)

    def wait_for(self, future: Future[Any]) -> None:
        self._channel.set_eager(self.rank > 0)  # if rank 0 were eager too, all would spin
        try:
            future.exception()
        finally:
            self._channel.set_eager(False)

    def raise_error(self) -> None:
        if self._channel.close_reason is not None:
            if self._signals.received is not None and self._signals.raised is None:
                raise self._signals.exception()
            raise RankError(f"Rank {self.rank} cannot go on: {self._channel.close_reason}")

    def leave(self, failure: str | None) -> str | None:
        channel, self._is_leaving = self._channel, True
        was_closed = channel.close_reason is not None
        channel.leave(f"failed with {failure}" if failure else "has left the run.")
        logger.removeFilter(self._warn_once)
        # The script's own collective can notice a dead rank before the channel does.
        return channel.close_reason if was_closed or channel.is_broken else None

    def disconnect(self, timeout: float) -> None:
        with suppress(RuntimeError):  # the link may be broken
            self._channel.disconnect(timeout)

    def _queue(self, item: Draft | Event) -> None:
        self._channel.items.append((self._channel.sync_point, item))

    def _wait(self, is_done: Callable[[], bool], place: str) -> None:
        # The end of the run has no deadline, since rank 0 may still have any amount of work.
        deadline = time.monotonic() + self._timeout
        with self._channel.changed:
            while not is_done():
                self.raise_error()
                if time.monotonic() > deadline and place != END:
                    raise RankError(
                        f"Rank {self.rank} has waited at {place} for {self._timeout:g} seconds "
                        f"(rank_timeout). {_SAME_LOOPS}"
                    )
                self._channel.changed.wait(_WAKE_INTERVAL)

    def _receive(self, topic: str, rank: int, value: Any) -> None:
        if topic == "place":
            sync_point, place, theirs = value
            self._places.setdefault(sync_point, {})[rank] = place, theirs
        elif topic == "gathered":
            self._gathered[rank] = value
        elif topic == "request":
            self._requests_at.add(value)
        elif topic == "warning":
            logger.warning("%s", value)
        elif topic in self._listeners and (rank != self.rank or topic == "ended"):
            self._listeners[topic](rank, value)
        if topic == "ended" and not self._is_leaving and not value.endswith("left the run."):
            # Warn at once, because the training thread may be stuck in a user's collective.
            warn(f"on rank {self.rank}: {value}")

    def _warn_once(self, record: logging.LogRecord) -> bool:
        """A logging filter that sends each distinct warning to rank 0, which shows it once."""
        text = record.getMessage()
        is_new = text not in self._warned
        self._warned.add(text)
        if is_new and self.rank and self._channel.close_reason is None:
            self._channel.send("warning", text, to_all=False)
            return False
        return is_new
