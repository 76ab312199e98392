"""`run.train(tqdm(loader))`, turned inside out so that the run sees the loader itself."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def inside_any_bar(loader: Any, loop: Callable[[Iterable[T]], Iterator[T]]) -> Iterator[T]:
    is_bar = any(kind.__name__ == "tqdm" for kind in type(loader).__mro__)
    return _through(loader, loop) if is_bar else loop(loader)


def _through(bar: Any, loop: Callable[[Iterable[T]], Iterator[T]]) -> Iterator[T]:
    loader = bar.iterable
    bar.iterable = loop(loader)
    try:
        yield from bar
    finally:
        bar.iterable = loader
