"""The team of several ranks, as their training threads use it."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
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
    def __init__(self, position: Position, signals: SignalHandler, timeout: float) -> None:
        super().__init__()
        self.rank, self.size = ranks_of_process()
        self.has_met = False
        """Whether there was an exchange since the last step's boundary."""
        self._position = position
        self._signals = signals
        self._timeout = timeout
        self._places: dict[int, dict[int, tuple[str, Any]]] = {}  # by beat and rank
        self._gathered: dict[int, Any] = {}
        self._requests_at: set[int] = set()
        self._listeners: dict[str, Callable[[int, Any], None]] = {}
        self._warned: set[str] = set()
        self._is_leaving = False
        self._channel = channel = RankChannel(position, signals, timeout, self._hear)
        self.write, self.announce = self._queue, self._queue
        logger.addFilter(self._warn_once)
        channel.start()

    def connect(self, write: Callable[[Draft], None], announce: Callable[[Event], None]) -> None:
        self._channel.merger = RecordMerger(write, announce)

    def exchange(self, place: str, value: T) -> list[T]:
        channel, beat = self._channel, self._channel.beat
        channel.send("place", (beat, place, value))
        channel.send_all_records()
        channel.advance()
        self.has_met = True

        def is_complete() -> bool:
            return channel.slowest_beat > beat or channel.most_steps > self._position.steps_begun

        self._wait(is_complete, place)
        arrivals = self._places.pop(beat, {})
        for rank in range(self.size):
            theirs = arrivals[rank][0] if rank in arrivals else "a training step"
            if theirs != place and (rank in arrivals or channel.slowest_beat > beat):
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

    def lead(self, place: str, work: Callable[[], T]) -> T:
        return cast(T, self.exchange(place, None if self.rank else work())[0])

    def vote(self, has_request: bool) -> bool:
        """Pass a step's boundary. Returns whether any rank had a request at the one before.

        That vote has had a whole step to arrive, so this does not wait unless ranks drift apart.
        """
        channel, beat = self._channel, self._channel.beat
        if has_request:
            channel.send("request", beat)
        channel.advance()
        if channel.slowest_beat < beat or channel.ending:
            self._wait(
                lambda: channel.slowest_beat >= beat, f"the end of step {self._position.step}"
            )
        if self._requests_at:
            with channel.changed:
                self._requests_at = {at for at in self._requests_at if at >= beat - 1}
        return beat - 1 in self._requests_at

    def listen(self, topic: str, hear: Callable[[int, Any], None]) -> None:
        self._listeners[topic] = hear

    def post(self, topic: str, value: object) -> None:
        self._channel.send(topic, value)

    def wait_for(self, future: Future[Any]) -> None:
        self._channel.set_eager(self.rank > 0)  # if all were, their links would spin
        try:
            future.exception()
        finally:
            self._channel.set_eager(False)

    def ending(self) -> str | None:
        return self._channel.ending

    def raise_error(self) -> None:
        if self._channel.ending is not None:
            if self._signals.received is not None and self._signals.raised is None:
                raise self._signals.exception()
            raise RankError(f"Rank {self.rank} cannot go on: {self._channel.ending}")

    def leave(self, failure: str | None) -> None:
        self._is_leaving = True
        self._channel.leave(f"failed with {failure}" if failure else "has left the run.")
        logger.removeFilter(self._warn_once)

    def _queue(self, item: Draft | Event) -> None:
        self._channel.items.append((self._channel.beat, item))

    def _wait(self, is_done: Callable[[], bool], place: str) -> None:
        # At the end, rank 0 may have any amount of work of its own left.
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

    def _hear(self, topic: str, rank: int, value: Any) -> None:
        if topic == "place":
            beat, place, theirs = value
            self._places.setdefault(beat, {})[rank] = place, theirs
        elif topic == "gathered":
            self._gathered[rank] = value
        elif topic == "request":
            self._requests_at.add(value)
        elif topic == "warning":
            logger.warning("%s", value)
        elif topic in self._listeners and (rank != self.rank or topic == "ended"):
            self._listeners[topic](rank, value)
        if topic == "ended" and not self._is_leaving and not value.endswith("left the run."):
            # Said now, because this rank may be stuck in a collective of the user's.
            warn(f"on rank {self.rank}: {value}")

    def _warn_once(self, record: logging.LogRecord) -> bool:
        """What every rank would say is said once, by rank 0."""
        text = record.getMessage()
        is_new = text not in self._warned
        self._warned.add(text)
        if is_new and self.rank and self._channel.ending is None:
            self._channel.send("warning", text, to_all=False)
            return False
        return is_new
