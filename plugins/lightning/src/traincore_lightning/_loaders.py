"""Stand-ins for Lightning's loaders, through which the run sees and saves their positions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from traincore import Run


class LoaderStandIn:
    """Has its loader's length and attributes, and knows whether a pass over it is open."""

    def __init__(self, loader: Any, added: Iterable[Any]) -> None:
        self.loader = loader
        self.is_muted = False
        """Whether `iter` gives no batches, and leaves the loader alone."""
        self._added = added
        self._batches: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Self:
        self.close()
        if not self.is_muted:
            self._batches = iter(self._added)
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            raise StopIteration
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = None
            raise

    @property
    def is_open(self) -> bool:
        return self._batches is not None

    def close(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()


class StandIns:
    """The stand-ins for the loaders of one phase, which Lightning may replace between epochs."""

    def __init__(self, run: Run, phase: str) -> None:
        self.is_muted = False
        """Whether the stand-ins that `for_loaders` returns are muted."""
        self._run = run
        self._phase = phase
        self._current: list[LoaderStandIn] = []
        self._exhausted: set[int] = set()

    def __iter__(self) -> Iterator[LoaderStandIn]:
        return iter(self._current)

    def for_loaders(self, loaders: Sequence[Any]) -> list[LoaderStandIn]:
        if [id(each.loader) for each in self._current] != [id(loader) for loader in loaders]:
            self.close()
            add = partial(self._run.add_loader, replace=True, can_skip=False)
            self._current = [
                LoaderStandIn(it, add(f"{self._phase}-{n}", it)) for n, it in enumerate(loaders)
            ]
        for index, each in enumerate(self._current):
            each.is_muted = self.is_muted or index in self._exhausted
        return self._current

    @contextmanager
    def only(self, were_open: Sequence[bool]) -> Iterator[None]:
        """Mute the loaders that the resumed pass had exhausted, or they would start again."""
        self._exhausted = {index for index, was_open in enumerate(were_open) if not was_open}
        yield
        self._exhausted = set()
        for each in self._current:
            each.is_muted = False

    def close(self) -> None:
        """End the open passes. Lightning stops at a loader's length, and never exhausts it."""
        for each in self._current:
            each.close()
