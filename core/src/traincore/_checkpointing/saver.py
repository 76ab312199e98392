"""The core's side of saving: handing a snapshot to the store, and hearing how the commit went.

Rank 0's store commits. With sharded state, every other rank's store writes its own shards first
and reports them. One save finishes before the next starts, so none is skipped.
"""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from traincore._plugins.hooks import Hooks
from traincore._ranks.base import SingleProcess
from traincore._state.trees import has_shards
from traincore._types.checkpoints import Checkpoint, Snapshot
from traincore._types.errors import CheckpointError, RankError, TraincoreError
from traincore._utils.messages import describe

T = TypeVar("T")


class Saver:
    def __init__(
        self,
        store: Hooks | None,
        folder: Path,
        ranks: SingleProcess,
        *,
        newest: Checkpoint | None,
        take_snapshot: Callable[[bool], Snapshot],
        on_commit: Callable[[Checkpoint], None],
        on_done: Callable[[], None],
        on_collected: Callable[[Checkpoint], None],
    ) -> None:
        """Only `on_collected` is called on the training thread."""
        self.has_store = store is not None
        self.newest = newest
        self.best: Checkpoint | None = None
        """Known on rank 0 after `finish`."""
        self._store = store or Hooks()
        self._folder = folder
        self._ranks = ranks
        self._take_snapshot = take_snapshot
        self._on_commit = on_commit
        self._on_done = on_done
        self._on_collected = on_collected
        self._pending: Future[Checkpoint] | None = None
        self._shards: dict[int, Future[Any]] = {}
        ranks.listen("committed", lambda _, checkpoint: _settle(self._pending, checkpoint))
        ranks.listen("shards", lambda rank, report: _settle(self._shards.get(rank), report))
        ranks.listen("ended", self._on_link_ended)

    def save(self, *, ends_epoch: bool) -> None:
        self.wait()
        # Made before the snapshot's exchanges, after which other ranks' news may come at once.
        pending = self._pending = Future()
        pending.add_done_callback(self._finished)
        self._shards = {
            rank: Future() for rank in range(1, self._ranks.size) if not self._ranks.rank
        }
        try:
            self._start(self._take_snapshot(ends_epoch), pending)
        except BaseException:
            self._pending = None
            raise
        self.collect()

    def collect(self) -> None:
        """Report the commit if it is done, or raise its error."""
        if self._pending is not None and self._pending.done():
            pending, self._pending = self._pending, None
            self.newest = pending.result()
            self._on_collected(self.newest)

    def wait(self) -> None:
        if self._pending is not None:
            self._ranks.wait_for(self._pending)
        self.collect()

    def finish(self) -> None:
        """Wait for all of the store's background work, also if the commit failed."""
        try:
            self.wait()
        finally:
            if self._ranks.rank == 0:
                self._store.wait_for_checkpoints()
                self._find_best()

    def _find_best(self) -> None:
        with suppress(TraincoreError):  # no reason to fail a run that is over
            listed = self._store.list_checkpoints(folder=self._folder) if self.newest else None
            self.best = next((each for each in listed or () if each.rank == 1), None)

    def _start(self, snapshot: Snapshot, pending: Future[Checkpoint]) -> None:
        ranks, shards = self._ranks, list(self._shards.values())
        is_sharded = ranks.size > 1 and has_shards(snapshot.state)
        if ranks.rank == 0:
            if is_sharded:
                snapshot = replace(snapshot, wait_for_shards=lambda: [s.result() for s in shards])
            commit = self._store.save_checkpoint(folder=self._folder, snapshot=snapshot)
            if not isinstance(commit, Checkpoint | Future):
                raise CheckpointError(
                    "The store's save_checkpoint must return a Checkpoint or a Future."
                )
            _when_done(commit, self._committed, pending)
        elif is_sharded:
            report = self._store.save_shards(
                folder=self._folder, snapshot=snapshot, rank=ranks.rank
            )
            _when_done(report, lambda written: ranks.post("shards", written), pending)

    def _committed(self, checkpoint: Checkpoint) -> None:
        # The others hear first, so that whoever waits for the commit has its news on the way.
        self._on_commit(checkpoint)
        self._ranks.post("committed", checkpoint)
        _settle(self._pending, checkpoint)

    def _finished(self, pending: Future[Checkpoint]) -> None:
        if (error := pending.exception()) is not None and self._ranks.rank == 0:
            self._ranks.post("committed", RankError(f"Rank 0 failed with {describe(error)}"))
        self._on_done()

    def _on_link_ended(self, _: int, reason: str) -> None:
        error = RankError(f"The last checkpoint was not committed: {reason}")
        for waiting in [self._pending] if self._ranks.rank else self._shards.values():
            _settle(waiting, error)
        self._on_done()


def _when_done(work: Future[T] | T, succeed: Callable[[T], None], failing: Future[Any]) -> None:
    def tell(done: Future[T]) -> None:
        if error := done.exception():
            _settle(failing, error)
        else:
            succeed(done.result())

    if isinstance(work, Future):
        work.add_done_callback(tell)
    else:
        succeed(work)


def _settle(future: Future[Any] | None, result: object) -> None:
    if future is None:
        return
    with suppress(InvalidStateError):  # the first news stands
        if isinstance(result, BaseException):
            future.set_exception(result)
        else:
            future.set_result(result)
