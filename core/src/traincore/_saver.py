"""The core's side of saving: handing a snapshot to the store, and hearing how the commit went."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from traincore._checkpoints import Checkpoint, Snapshot
from traincore._errors import CheckpointError
from traincore._plugins.hooks import Hooks


class Saver:
    def __init__(
        self,
        store: Hooks | None,
        folder: Path,
        *,
        newest: Checkpoint | None,
        take_snapshot: Callable[[bool], Snapshot],
        on_done: Callable[[Checkpoint | None], None],
        on_collected: Callable[[Checkpoint], None],
    ) -> None:
        """`on_done` may be called on any thread, and `on_collected` on the training thread."""
        self.has_store = store is not None
        self.newest = newest
        self._store = store or Hooks()
        self._folder = folder
        self._take_snapshot = take_snapshot
        self._on_done = on_done
        self._on_collected = on_collected
        self._commits: deque[Future[Checkpoint]] = deque()

    def save(self, *, ends_epoch: bool) -> None:
        self.wait()  # one at a time: the store may reuse its buffer, and none is skipped
        snapshot = self._take_snapshot(ends_epoch)
        commit = self._store.save_checkpoint(folder=self._folder, snapshot=snapshot)
        if isinstance(commit, Checkpoint):
            checkpoint, commit = commit, Future()
            commit.set_result(checkpoint)
        if not isinstance(commit, Future):
            raise CheckpointError(
                "The store's save_checkpoint must return a Checkpoint or a Future."
            )
        told: Future[Checkpoint] = Future()
        self._commits.append(told)
        commit.add_done_callback(lambda done: self._tell(done, told))
        self.collect()

    def collect(self) -> None:
        """Report the commits that are done, and raise the error of one that failed."""
        while self._commits and self._commits[0].done():
            self.newest = self._commits.popleft().result()
            self._on_collected(self.newest)

    def wait(self) -> None:
        for commit in self._commits:
            commit.exception()
        self.collect()

    def finish(self) -> None:
        """Wait for all of the store's background work, also if a commit failed."""
        try:
            self.wait()
        finally:
            self._store.wait_for_checkpoints()

    def _tell(self, done: Future[Checkpoint], told: Future[Checkpoint]) -> None:
        # The sinks hear first, so that whoever waits for a commit has its event on the way.
        if (error := done.exception()) is None:
            self._on_done(done.result())
            told.set_result(done.result())
        else:
            told.set_exception(error)
        self._on_done(None)
