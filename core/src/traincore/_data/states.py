"""The kinds of state that a loader keeps from one pass to the next, behind one interface."""

import inspect
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from traincore._compat import dataloader
from traincore._compat.dataloader import ResumableIterator
from traincore._compat.streaming import is_streaming_dataset
from traincore._data.values import LoaderValue
from traincore._data.workers import WorkerValues, watching_workers, workers_may_have_changed
from traincore._state import generators
from traincore._state.entries import has_state_dict
from traincore._state.trees import copy_tree


def reference_to(thing: object) -> Callable[[], Any]:
    """A weak reference, or a strong one for a type that allows none."""
    try:
        return weakref.ref(thing)
    except TypeError:
        return lambda: thing


class LoaderState:
    """One piece of state, which lives as long as its owner does."""

    def __init__(self, owner: object) -> None:
        self.owner = reference_to(owner)

    def is_same_as(self, other: "LoaderState") -> bool:
        return type(self) is type(other) and self.owner() is other.owner()

    def capture(self) -> Any:
        """What a checkpoint stores, or None if there is nothing to restore."""
        raise NotImplementedError

    def restore(self, saved: Any) -> None:
        """Put back what `capture` returned between two passes."""

    def obstacle(self, saved: Any) -> str | None:
        """Why `restore` cannot make it as it was, if it cannot."""
        return None

    def is_always_long_lived(self) -> bool:
        """Whether it outlives its pass even if it did not exist before the loops."""
        return False

    def version(self) -> object:
        """A value that changes whenever the state does. None says that every pass changes it."""
        return None

    def seed(self) -> int | None:
        """Identifies what the script set it to, if the script can set it."""
        return None

    def was_set_by_script(self, at_last_start: object) -> bool:
        """Whether a change between two passes is one that the script will make again."""
        return False


class ValueState(LoaderState):
    """A generator or an epoch counter."""

    def __init__(self, value: LoaderValue) -> None:
        super().__init__(value.owner)
        self._name = value.name

    @property
    def is_counter(self) -> bool:
        return self._name is not None

    def is_same_as(self, other: LoaderState) -> bool:
        is_value = isinstance(other, ValueState) and self._name == other._name
        return is_value and self.owner() is other.owner()

    def capture(self) -> Any:
        return LoaderValue(self.owner(), self._name).get()

    def restore(self, saved: Any) -> None:
        LoaderValue(self.owner(), self._name).set(saved)

    def version(self) -> object:
        return self.capture()

    def seed(self) -> int | None:
        return zlib.crc32(repr(self.capture()).encode())

    def was_set_by_script(self, at_last_start: object) -> bool:
        return True


class TorchGeneratorState(ValueState):
    """A `torch.Generator`, which remembers its seed, so seeding can be told from drawing."""

    def __init__(self, value: LoaderValue, *, is_in_use: bool = False) -> None:
        super().__init__(value)
        self.owner = lambda: value.owner  # a loader that is made anew may be given it again
        self._is_in_use = is_in_use

    def obstacle(self, saved: Any) -> str | None:
        return _OPENED_OUTSIDE.format("its own generator") if self._is_in_use else None

    def seed(self) -> int | None:
        return int(self.owner().initial_seed())

    def was_set_by_script(self, at_last_start: object) -> bool:
        fresh = torch.Generator(self.owner().device).manual_seed(self.owner().initial_seed())
        return self.capture() in (at_last_start, generators.get_state(fresh))


class WorkersState(LoaderState):
    """The persistent workers of a `DataLoader`."""

    @property
    def iterator(self) -> ResumableIterator | None:
        kept = dataloader.kept_iterator(self.owner())
        return kept if isinstance(kept, ResumableIterator) else None

    def track(self) -> None:
        """Have the loader start its workers through a `ResumableIterator`, if it has none yet."""
        if dataloader.is_ordinary(self.owner()) and dataloader.kept_iterator(self.owner()) is None:
            self.restore(None)

    def drain(self) -> None:
        """Take the batches that the workers made for a pass that was left."""
        if (iterator := self.iterator) is not None:
            iterator.drain()

    def capture(self) -> Any:
        if (iterator := self.iterator) is None:
            return {"lost": workers_may_have_changed(self.owner())}
        if iterator.seed_state is None:
            return None
        # A worker reports its state with each batch, so what it has done since its last one that
        # was taken is lost: prefetching, or the code at the end of an `IterableDataset`.
        lost = any(each.get("changed") for each in iterator.workers.values())
        if isinstance(self.owner().dataset, IterableDataset):
            lost |= any(each.get("counts_epochs") for each in iterator.workers.values())
        else:
            lost &= iterator.prefetched > 0
        return {"birth": iterator.seed_state, "workers": dict(iterator.workers), "lost": lost}

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        """The workers start when the next pass does. With None, they start as new ones."""
        saved = saved or {"workers": None, "birth": None}
        if "workers" in saved and dataloader.is_ordinary(self.owner()):
            iterator = ResumableIterator(WorkerValues, saved["workers"], saved["birth"])
            dataloader.keep_iterator(self.owner(), iterator)

    def obstacle(self, saved: Any) -> str | None:
        if not saved or not saved.get("lost"):
            return None
        if not dataloader.is_ordinary(self.owner()):
            return (
                f"the persistent workers of a {type(self.owner()).__name__} have generators that "
                "cannot be saved. Use persistent_workers=False, or an ordinary DataLoader"
            )
        if "workers" in saved and isinstance(self.owner().dataset, IterableDataset):
            return (
                "persistent workers keep copies of an IterableDataset that draws random numbers or "
                "counts epochs, and what those did after their last batch is not saved. "
                "Use persistent_workers=False"
            )
        if "workers" in saved:
            return _OPENED_OUTSIDE.format("persistent workers")
        return (
            "the loader's persistent workers were not started by traincore, so their generators "
            "are not saved. Do not iterate it before the run does"
        )

    def version(self) -> object:
        return dataloader.progress_of(self.owner())


class StateDictState(LoaderState):
    """A loader that has `state_dict` and `load_state_dict`."""

    def __init__(self, owner: object, *, is_wrapped: bool = False) -> None:
        super().__init__(owner)
        self._is_wrapped = is_wrapped

    def capture(self) -> Any:
        return self.owner().state_dict()

    def restore(self, saved: Any) -> None:
        loader = self.owner()
        if saved is None or not has_state_dict(loader):
            return
        is_dataloader = isinstance(loader, DataLoader)
        if not is_streaming_dataset(loader.dataset if is_dataloader else loader):
            loader.load_state_dict(copy_tree(saved))
        with generators.undisturbed():  # a loader that loads lazily may draw a seed as it does
            if is_dataloader:
                with watching_workers(loader):
                    dataloader.finish_loading(loader)
            else:
                loader.state_dict()

    def version(self) -> object:
        return dataloader.progress_of(self.owner()) if self._is_wrapped else None


class IteratorState(LoaderState):
    """The position of an iterator, which cannot be saved."""

    def capture(self) -> Any:
        iterator = self.owner()
        is_spent = inspect.isgenerator(iterator) and iterator.gi_frame is None
        return None if is_spent else True

    def is_always_long_lived(self) -> bool:
        return dataloader.has_persistent_workers(self.owner())

    def obstacle(self, saved: Any) -> str | None:
        if self.is_always_long_lived():
            return _OPENED_OUTSIDE.format("persistent workers")
        return (
            "the loader is an iterator, which earlier passes have advanced. "
            "Pass the iterable itself, or give it a state_dict"
        )


_OPENED_OUTSIDE = (
    "a DataLoader with {} is iterated where traincore cannot see it. "
    "Pass it to run.train or run.evaluate as it is, and iterate it nowhere else"
)
