"""What the loop asks of the ranks, and the answers when there is only one."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import Any, TypeVar

from traincore._ranks import ddp
from traincore._types.events import Event
from traincore._values.draft import Draft

T = TypeVar("T")


def _ignore(_: object) -> None:
    pass


class SingleProcess:
    rank = 0
    size = 1

    def __init__(self) -> None:
        self.write: Callable[[Draft], None] = _ignore
        """Hands over a record. The ranks' records of one step become one."""
        self.announce: Callable[[Event], None] = _ignore
        """Hands over an event, in its place among the records. Only rank 0's count."""

    @cached_property
    def synced_parameters(self) -> set[int]:
        return ddp.synced_parameters()

    def connect(self, write: Callable[[Draft], None], announce: Callable[[Event], None]) -> None:
        """On rank 0: say where records and events go."""
        self.write, self.announce = write, announce

    def exchange(self, place: str, value: T) -> list[T]:
        """Wait until every rank is at this place, and return their values in the order of rank."""
        return [value]

    def gather(self, place: str, value: T) -> list[T]:
        """Like `exchange`, but only rank 0 gets the values."""
        return [value]

    def lead(self, place: str, work: Callable[[], T]) -> T:
        """Do the work on rank 0, and return its result on every rank."""
        return work()

    def listen(self, topic: str, hear: Callable[[int, Any], None]) -> None:
        """Have `hear` called, on any thread, with the rank and value of others' posts."""

    def post(self, topic: str, value: object) -> None:
        """Tell the other ranks, from any thread, without waiting."""

    def wait_for(self, future: Future[Any]) -> None:
        """Wait for something that rank 0 will post."""
        future.exception()

    def ending(self) -> str | None:
        """Why the link between the ranks is down, if it is."""
        return None

    def raise_error(self) -> None:
        """Raise `RankError` if another rank has failed or gone."""

    def leave(self, failure: str | None) -> None:
        """End the link for all ranks."""
