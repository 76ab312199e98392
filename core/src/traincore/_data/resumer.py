"""Chooses how each loader is iterated, and says once when a resume may not be exact."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch.utils.data import Subset

from traincore._compat import dataloader, streaming
from traincore._data.checksums import checksum_of_split
from traincore._data.contents import WORKERS, LoaderContents
from traincore._data.passes import LoaderPass
from traincore._data.replaying import ReplayingPass
from traincore._data.script_variables import ExistingObjects
from traincore._data.skipping import SkippingPass
from traincore._data.stateful import StatefulPass
from traincore._data.states import WorkersState
from traincore._data.tracker import LoaderTracker, TrackedLoader
from traincore._signals import SignalHandler
from traincore._state.registry import StateRegistry
from traincore._utils.messages import WarnOnce

_SPLITS_KEPT = 32


class LoaderResumer:
    """Starts and resumes the passes of one attempt, and saves the state of their loaders.

    Args:
        saved: What `state_dict` returned for the checkpoint that is resumed, if one is.
        is_saved: Whether the run has a store. Without one, loaders are iterated as they are.
    """

    def __init__(
        self,
        registry: StateRegistry,
        signals: SignalHandler,
        saved: Mapping[str, Any] | None,
        *,
        is_saved: bool,
    ) -> None:
        self.has_warned = False
        """Whether it has said that this resume may not be exact."""
        self._is_saved = is_saved
        self._registry = registry
        self._signals = signals
        self._resumed = saved is not None
        self._warnings = WarnOnce()
        self._tracker = LoaderTracker(saved, self.warn_inexact)
        self._saved_splits: Mapping[str, list[int]] = saved["splits"] if saved else {}
        self._splits = dict(self._saved_splits)
        self._has_begun = self._has_other_ranks = False
        self._passes: weakref.WeakSet[LoaderPass] = weakref.WeakSet()

    def warn_inexact(self, reason: str) -> None:
        if self._resumed and not self._has_other_ranks:
            self.has_warned = True
            self._warnings.warn(reason, f"this resume may not be exact: {reason}.")

    def note_ranks(self, before: int, now: int) -> None:
        """Warn of another number of ranks, in place of every later warning."""
        if before != now:
            self.warn_inexact(
                f"it was saved by {before} rank(s) and has {now}, so the data order differs"
            )
            self._has_other_ranks = True

    def before_training(self) -> None:
        """Call this as each training loop starts, before the top of its first epoch runs."""
        if self._resumed and not self._has_begun:
            self._has_begun = True
            subsets = {Subset.__name__} if self._saved_splits else set()
            self._tracker.existing = ExistingObjects(self._tracker.undecided_types() | subsets)

    def start(self, loader: Any, phase: str) -> LoaderPass:
        contents = self._inspect(loader, phase)
        loader_pass = self._new_pass(contents, self._tracker.begin_pass(contents, phase))
        loader_pass.start()
        return loader_pass

    def resume(self, loader: Any, saved: Mapping[str, Any], phase: str = "train") -> LoaderPass:
        """Go on with the pass for which `state_of` returned `saved`."""
        contents = self._inspect(loader, phase, is_same_pass=True)
        tracked = self._tracker.continue_pass(contents, phase, saved["slot"])
        loader_pass = self._new_pass(contents, tracked)
        loader_pass.resume(saved)
        return loader_pass

    def after_epoch(self) -> None:
        self._tracker.end_epoch()

    def release(self) -> None:
        """Let go of every open pass, so that its workers end."""
        for loader_pass in self._passes:
            loader_pass.release()

    def state_dict(self) -> dict[str, Any]:
        return self._tracker.state_dict() | {"splits": self._splits}

    def state_of(self, loader_pass: LoaderPass) -> dict[str, Any]:
        tracked = loader_pass.tracked
        index = None if tracked is None else self._tracker.loaders.index(tracked)
        return loader_pass.state_dict() | {"slot": index}

    def _inspect(self, loader: Any, phase: str, *, is_same_pass: bool = False) -> LoaderContents:
        kept = list(self._registry.state.values())
        contents = LoaderContents(loader, kept, search=self._is_saved)
        self._check_split(loader, phase, is_same_pass)
        if not self._resumed:
            return contents
        if any(x.num_workers and not getattr(x, "in_order", True) for x in contents.dataloaders):
            self.warn_inexact("the loader has in_order=False")
        workers = contents.states.get(WORKERS)
        if (
            isinstance(workers, WorkersState)
            and workers.iterator is not None
            and not self._tracker.knows(workers)
        ):
            workers.restore(None)  # they are an earlier attempt's, as in a notebook
        for stream in contents.streams:
            if any(each is stream or each is loader for each in kept):
                streaming.forget_position(stream)  # the pass finds its own position
        return contents

    def _new_pass(self, contents: LoaderContents, tracked: TrackedLoader | None) -> LoaderPass:
        kind: type[LoaderPass] = ReplayingPass
        if not self._is_saved:
            kind = LoaderPass
        elif contents.has_state_dict:
            kind = StatefulPass
        elif dataloader.can_skip(contents.loader):
            kind = SkippingPass
        generators = self._registry.generators()
        loader_pass = kind(contents, tracked, generators, self._signals, self.warn_inexact)
        self._passes.add(loader_pass)
        return loader_pass

    def _check_split(self, loader: Any, phase: str, is_same_pass: bool) -> None:
        if (split := checksum_of_split(loader)) is None:
            return
        # A script may choose another subset in each epoch, or in each stage.
        must_be_same = is_same_pass or loader.dataset in self._tracker.existing
        if must_be_same and split not in self._saved_splits.get(phase, [split]):
            self.warn_inexact(
                "the data is split differently than before, which may mix training and held-out "
                "samples. Seed the generator before random_split"
            )
        if split not in (known := self._splits.get(phase, [])):
            self._splits[phase] = [*known[-_SPLITS_KEPT:], split]
