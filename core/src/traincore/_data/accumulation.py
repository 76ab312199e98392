"""Dividing a pass's batches into the groups whose gradients are accumulated."""

from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any, TypeVar

T = TypeVar("T")


def length_of(loader: Any) -> int | None:
    """The loader's length, or None if it has none. Some loaders say 0 for "unknown"."""
    try:
        return len(loader) or None
    except (TypeError, ValueError, NotImplementedError, OverflowError):
        return None


def with_group_sizes(
    batches: Iterator[T], accumulate: int, expected: int, on_read_ahead: Callable[[], None]
) -> Iterator[tuple[T, int]]:
    """Pair each batch with the size of its group. The `expected` batches are not read ahead."""
    if accumulate == 1:
        return zip(batches, repeat(1))
    return _grouped(batches, accumulate, expected, on_read_ahead)


def _grouped(
    batches: Iterator[T], accumulate: int, expected: int, on_read_ahead: Callable[[], None]
) -> Iterator[tuple[T, int]]:
    for start in range(0, expected, accumulate):
        size = min(accumulate, expected - start)
        yield from zip(islice(batches, size), repeat(size))
    # Beyond the expected batches, each group is fetched whole, because its first batch needs its
    # size. So no fetched batch is unused at a boundary, where a checkpoint would lose it.
    while group := list(islice(batches, accumulate)):
        on_read_ahead()
        size = len(group)
        while group:
            yield group.pop(0), size
