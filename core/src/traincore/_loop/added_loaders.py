"""Loaders that the script draws from by hand, and that go on where they were after a resume."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from traincore._compat.dataloader import without_persistence
from traincore._data.passes import LoaderPass
from traincore._data.resumer import LoaderResumer
from traincore._loop.counter import PassCounter
from traincore._loop.skips import BatchSkips
from traincore._state import generators
from traincore._types.errors import ConfigError
from traincore._types.names import is_evaluation

T = TypeVar("T")


@dataclass
class AddedLoaders:
    """All the loaders given to `run.add_loader`, and their saved positions."""

    resumer: LoaderResumer
    counter: PassCounter
    skips: BatchSkips
    saved: dict[str, Mapping[str, Any] | None]
    """The position of each open pass that a resume has not taken up yet. None for no open pass."""
    before_draw: Callable[[], None] = lambda: None
    is_open: bool = True
    can_skip: bool = True
    """False once a loader was added whose batches the script counts."""
    _by_name: dict[str, "AddedLoader[Any]"] = field(default_factory=dict)

    @property
    def has_any(self) -> bool:
        return bool(self._by_name)

    def add(
        self, name: str, loader: Iterable[T], *, replace: bool, can_skip: bool = True
    ) -> "AddedLoader[T]":
        if name in self._by_name and not replace:
            raise ConfigError(
                f"A loader named {name!r} was added already. Rename it, or pass replace=True."
            )
        self.can_skip &= can_skip
        added = self._by_name[name] = AddedLoader(name, loader, self)
        return added

    def clear(self) -> None:
        self._by_name.clear()

    def skip_if_due(self, name: str, batches: Iterator[Any]) -> None:
        """Only a draw for training skips: not one for an evaluation, nor one in repeated code."""
        is_training = not is_evaluation(self.counter.position.phase)
        if self.is_open and self.can_skip and is_training and self.counter.fast_forward is None:
            self.skips.drop(batches, name)

    def state_dict(self) -> dict[str, Mapping[str, Any] | None]:
        live = {name: each._position() for name, each in self._by_name.items()}
        return live | self.saved


class AddedLoader(Generic[T]):
    """Iterates like its loader, whose length and attributes it also has."""

    def __init__(self, name: str, loader: Iterable[T], owner: AddedLoaders) -> None:
        self._name = name
        self._loader: Any = loader
        self._owner = owner
        self._latest: Callable[[], _AddedIterator[T] | None] = lambda: None

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[T]:
        # After the fast-forward, only the first `iter()` inside a pass resumes the saved position.
        # One at the top of an epoch starts a new pass, as it did before the restart.
        is_in_pass = bool(self._owner.counter.position.passes)
        return self._begin(goes_on=is_in_pass and self._latest() is None)

    def _cycle(self) -> Iterator[T]:
        yield from self._begin(goes_on=True)
        while True:
            batches, dropped = self._begin(goes_on=False), self._owner.skips.dropped(self._name)
            try:
                yield next(batches)
            except StopIteration:
                if self._owner.skips.dropped(self._name) > dropped:  # a whole pass was skipped
                    continue
                raise ConfigError(f"The loader {self._name!r} has no batches to cycle.") from None
            yield from batches

    def _begin(self, *, goes_on: bool) -> Iterator[T]:
        owner = self._owner
        if not owner.is_open:
            return iter(self._loader)  # type: ignore[no-any-return]
        batches = _AddedIterator(self)
        if owner.counter.fast_forward is not None:
            batches.repeat()
        else:
            owner.before_draw()
            batches.open(owner.saved.get(self._name) if goes_on else None)
        self._latest = weakref.ref(batches)
        return batches

    def _position(self) -> Mapping[str, Any] | None:
        batches = self._latest()
        return self._owner.resumer.state_of(batches.source) if batches and batches.source else None


class _AddedIterator(Generic[T]):
    """One pass over an added loader. It is open until it is exhausted, closed or dropped."""

    def __init__(self, added: AddedLoader[T]) -> None:
        self.source: LoaderPass | None = None
        self._name, self._loader, self._owner = added._name, added._loader, added._owner
        self._batches: Iterator[T] = iter(())
        self._is_repeating = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        owner = self._owner
        if owner.is_open:
            owner.before_draw()
        if self._is_repeating and owner.counter.fast_forward is None:
            self._is_repeating, self._batches = False, iter(())
            if (saved := owner.saved.get(self._name)) or self._name not in owner.saved:
                self.open(saved)
        if self.source is not None and not self.source.fetched:
            self.source.note_first_fetch()
        if owner.skips.due:
            owner.skip_if_due(self._name, self._batches)
        try:
            return next(self._batches)
        except StopIteration:
            self.source = None
            raise

    def __del__(self) -> None:
        self.close()

    def repeat(self) -> None:
        """Give the first batches again until the fast-forward ends, and then the saved pass's."""
        self._is_repeating = True
        fast_forward = self._owner.counter.fast_forward
        if fast_forward is not None and fast_forward.has_restored_generators:
            with generators.undisturbed():
                self._batches = iter(without_persistence(self._loader))
        else:
            self._batches = iter(without_persistence(self._loader))

    def open(self, saved: Mapping[str, Any] | None) -> None:
        resumer = self._owner.resumer
        self._owner.saved.pop(self._name, None)
        if saved is None:
            self.source = resumer.start(self._loader, f"loader/{self._name}")
        else:
            self.source = resumer.resume(self._loader, saved, f"loader/{self._name}")
        self._batches = self.source.batches()

    def close(self) -> None:
        source, self.source, self._batches = self.source, None, iter(())
        self._is_repeating = False
        if source is not None and self._owner.is_open:
            source.leave()
