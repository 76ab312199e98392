"""Support for `run.train(tqdm(loader))`: the bar is moved outside, so the run sees the loader."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def inside_any_bar(loader: Any, loop: Callable[[Iterable[T]], Iterator[T]]) -> Iterator[T]:
    """Return `loop(loader)`. If the loader is a tqdm bar, the bar shows that loop's progress."""
    is_bar = any(kind.__name__ == "tqdm" for kind in type(loader).__mro__)
    return _with_bar(loader, loop) if is_bar else loop(loader)


def _with_bar(bar: Any, loop: Callable[[Iterable[T]], Iterator[T]]) -> Iterator[T]:
    loader = bar.iterable
    bar.iterable = loop(loader)
    try:
        yield from bar
    finally:
        bar.iterable = loader
