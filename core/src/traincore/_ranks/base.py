"""The operations between ranks, in their trivial form for a run of one process."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from traincore._ranks.ddp import DDPFinder
from traincore._types.events import Event
from traincore._values.draft import Draft

T = TypeVar("T")


def _ignore(_: object) -> None:
    pass


class SingleProcess:
    """A run's ranks when there is only one. `ProcessGroup` overrides it for several."""

    rank = 0
    size = 1

    def __init__(self) -> None:
        self.write: Callable[[Draft], None] = _ignore
        """Hands over a record. The ranks' records of one step become one."""
        self.send_event: Callable[[Event], None] = _ignore
        """Hands over an event, in its place among the records. Only rank 0's count."""
        self.ddp = DDPFinder()

    def connect(self, write: Callable[[Draft], None], send_event: Callable[[Event], None]) -> None:
        """On rank 0: say where records and events go."""
        self.write, self.send_event = write, send_event

    def exchange(self, place: str, value: T) -> list[T]:
        """Wait until every rank is at this place, and return their values in the order of rank."""
        return [value]

    def gather(self, place: str, value: T) -> list[T]:
        """Like `exchange`, but only rank 0 gets the values."""
        return [value]

    def broadcast(self, place: str, work: Callable[[], T]) -> T:
        """Do the work on rank 0, and return its result on every rank."""
        return work()

    def listen(self, topic: str, receive: Callable[[int, Any], None]) -> None:
        """Have `receive` called, on any thread, with the rank and value of others' posts."""

    def post(self, topic: str, value: object, *, to_all: bool = True) -> None:
        """Send a value to the other ranks, or to rank 0 alone, from any thread. Never waits."""

    def wait_for(self, future: Future[Any]) -> None:
        """Wait for a future that a post from rank 0 will complete."""
        future.exception()

    def raise_error(self) -> None:
        """Raise `RankError` if another rank has failed or gone."""

    def leave(self, failure: str | None) -> str | None:
        """Close the channel for all ranks. If another rank is the cause, return what it did."""
        return None

    def disconnect(self, timeout: float) -> None:
        """After `leave`: wait up to `timeout` until rank 0 calls this too, if it is closing.

        A launcher kills every rank soon after the first has exited, and rank 0 has most to finish.
        """
