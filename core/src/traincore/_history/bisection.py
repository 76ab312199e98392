"""Finding a record by bisection, because a long run has too many to read."""

from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

from traincore._history.lineage import ENDLESS, Span
from traincore._history.reader import JournalReader
from traincore._types.records import Record


def last_number(folder: Path, spans: list[Span]) -> int:
    """The highest number that a record of this history has had, or 0."""
    reader = JournalReader(folder, spans)
    inherited = max((span.last for span in spans if span.last != ENDLESS), default=0)

    def is_last(number: int) -> bool:
        return next(reader.read_packed(number, ENDLESS), None) is None

    width = 1
    while not is_last(inherited + width):
        width *= 2
    return inherited + bisect_left(range(inherited, inherited + width), True, key=is_last)


def first_from_step(
    folder: Path, spans: list[Span], step: int, is_in_order: Callable[[Record], bool]
) -> Record | None:
    """The first record at this step or a later one, or else the last, of those `is_in_order`."""
    reader, last = JournalReader(folder, spans), last_number(folder, spans)

    def first_after(number: int) -> Record | None:
        return next(filter(is_in_order, reader.read(number, last)), None)

    def has_reached(number: int) -> bool:
        return (record := first_after(number)) is None or record.step >= step

    number = bisect_left(range(last), True, key=has_reached)
    return first_after(number) or first_after(max(number - 1, 0))
