"""Handing snapshots to the store, and learning on every rank how each commit went.

Rank 0's store commits. Every other rank's store first writes that rank's shards and own state, and
reports them to rank 0.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from traincore._checkpointing.snapshots import LoopState, SnapshotBuilder
from traincore._checkpointing.structure import StructureCheck
from traincore._plugins.hookspecs import StoreHooks
from traincore._state.trees import has_shards
from traincore._types.checkpoints import Checkpoint, Snapshot
from traincore._types.errors import CheckpointError, RankError, TraincoreError
from traincore._types.events import CheckpointSaved
from traincore._types.position import Position
from traincore._utils.garbage import collector_paused
from traincore._utils.messages import describe

T = TypeVar("T")


class Saver:
    """Starts saves, and returns a future of each commit. One must be done before the next."""

    def __init__(
        self,
        store: StoreHooks,
        folder: Path,
        builder: SnapshotBuilder,
        position: Position,
        newest: Checkpoint | None,
    ) -> None:
        self.newest = newest
        """The latest checkpoint that was committed or resumed from."""
        self.best: Checkpoint | None = None
        """Known on rank 0 after `close`."""
        self.structure = StructureCheck()
        for name, thing in builder.registry.state.items():
            self.structure.note(name, thing)
        self._store = store
        self._folder = folder
        self._builder = builder
        self._position = position
        self._ranks = ranks = builder.ranks
        self._commit: Future[Checkpoint] | None = None
        self._shards: dict[int, Future[Any]] = {}
        ranks.listen("committed", lambda _, result: self._complete_commit(result))
        ranks.listen("shards", lambda rank, report: _complete(self._shards.get(rank), report))
        ranks.listen("ended", self._on_channel_closed)

    @collector_paused()
    def save(self, loop: LoopState) -> Future[Checkpoint]:
        """Every rank calls this. Training may go on as soon as it returns."""
        # The futures come first: other ranks may answer right after the snapshot's exchanges.
        commit = self._commit = Future()
        commit.add_done_callback(self._tell_ranks_of_failure)
        other_ranks = () if self._ranks.rank else range(1, self._ranks.size)
        self._shards = {rank: Future() for rank in other_ranks}
        snapshot = self._builder.build(loop)
        self.structure.check(snapshot.state)
        self._hand_to_store(snapshot, commit)
        if self._builder.dispatcher is not None:
            self._builder.dispatcher.wake()
        return commit

    def close(self) -> None:
        """On rank 0, wait for all of the store's background work, and find the best checkpoint."""
        if self._ranks.rank == 0:
            self._store.wait_for_checkpoints()
            with suppress(TraincoreError):  # no reason to fail a run that is over
                listed = self._store.list_checkpoints(folder=self._folder) if self.newest else None
                self.best = next((each for each in listed or () if each.rank == 1), None)

    def _hand_to_store(self, snapshot: Snapshot, commit: Future[Checkpoint]) -> None:
        ranks, shards = self._ranks, list(self._shards.values())
        has_own_files = self._builder.rank_saves.has_own_files
        is_sharded = has_own_files or (ranks.size > 1 and has_shards(snapshot.state))
        if ranks.rank == 0:
            if is_sharded:
                snapshot = replace(snapshot, wait_for_shards=lambda: [s.result() for s in shards])
            saved = self._store.save_checkpoint(folder=self._folder, snapshot=snapshot)
            if not isinstance(saved, Checkpoint | Future):
                raise CheckpointError(
                    "The store's save_checkpoint must return a Checkpoint or a Future."
                )
            _when_done(saved, self._announce_commit, commit)
        elif is_sharded:
            report = self._store.save_shards(
                folder=self._folder, snapshot=snapshot, rank=ranks.rank
            )
            _when_done(report, lambda written: ranks.post("shards", written), commit)

    def _announce_commit(self, checkpoint: Checkpoint) -> None:
        # Sinks and ranks are told first, because whoever waits for the future may close them.
        assert self._builder.dispatcher is not None
        step, epoch = self._position.step, self._position.epoch
        event = CheckpointSaved(checkpoint=checkpoint, step=step, epoch=epoch, time=time.time())
        self._builder.dispatcher.send_event(event, at_once=True)
        self._ranks.post("committed", checkpoint)
        self._complete_commit(checkpoint)

    def _complete_commit(self, result: Checkpoint | BaseException) -> None:
        if isinstance(result, Checkpoint):
            self.newest = result
        _complete(self._commit, result)

    def _tell_ranks_of_failure(self, commit: Future[Checkpoint]) -> None:
        rank, error = self._ranks.rank, commit.exception()
        if error is not None and not (rank and isinstance(error, RankError)):  # rank 0 knows those
            failure = RankError(f"Rank {rank} failed with {describe(error)}")
            self._ranks.post("shards" if rank else "committed", failure, to_all=rank == 0)

    def _on_channel_closed(self, _: int, reason: str) -> None:
        error = RankError(f"The last checkpoint was not committed: {reason}")
        for waiting in [self._commit] if self._ranks.rank else self._shards.values():
            _complete(waiting, error)


def _when_done(work: Future[T] | T, on_result: Callable[[T], None], on_error: Future[Any]) -> None:
    """Pass the work's result to a function, or its error to a future."""

    def report(done: Future[T]) -> None:
        if error := done.exception():
            _complete(on_error, error)
        else:
            on_result(done.result())

    if isinstance(work, Future):
        work.add_done_callback(report)
    else:
        on_result(work)


def _complete(future: Future[Any] | None, result: object) -> None:
    """Set a future's result or exception, unless it has one."""
    if future is None:
        return
    with suppress(InvalidStateError):
        if isinstance(result, BaseException):
            future.set_exception(result)
        else:
            future.set_result(result)
