"""The store hooks: saving in the background, listing and loading."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from traincore import Checkpoint, CheckpointError, Snapshot
from traincore_checkpoint import _contents as contents
from traincore_checkpoint._manifest import FILE_NAME, FileSum, Manifest, Writers
from traincore_checkpoint._mirror import Mirror
from traincore_checkpoint._retention import Policy, ranks_of, reasons_to_keep
from traincore_checkpoint._shelf import Shelf, base_name
from traincore_checkpoint._staging import Staging

T = TypeVar("T")
Report = dict[str, FileSum]
"""The files that one rank wrote."""


class Store:
    """Writes the checkpoints of one attempt. The core lets one save finish before the next."""

    def __init__(
        self, folder: Path, policy: Policy, *, background: bool, mirror: Mirror | None
    ) -> None:
        self._mirror = mirror
        self.shelf = Shelf(folder)
        self._staging = Staging() if background else None
        self.kept: list[Manifest] = []
        """Oldest first."""
        self._policy = policy
        self._thread: threading.Thread | None = None

    def open(self, damaged: Sequence[Checkpoint]) -> None:
        self.shelf.set_aside(damaged)
        self.shelf.clear_unfinished()
        self.kept = self.shelf.manifests()
        if self.kept:  # finish a rotation that a kill cut short
            self._rotate(self.kept[-1].policy)
        if self._mirror is not None:
            self._mirror.start(self.shelf.run_folder)

    def prepare(self, state: Mapping[str, Any]) -> None:
        if self._staging is not None:
            self._staging.prepare(state)

    def save(
        self, snapshot: Snapshot, scores: Mapping[str, float]
    ) -> Checkpoint | Future[Checkpoint]:
        self.wait()
        manifest = Manifest(
            name=self.shelf.free_name(
                base_name(snapshot.step, snapshot.epoch, snapshot.ends_epoch)
            ),
            run_id=snapshot.run_id,
            step=snapshot.step,
            epoch=snapshot.epoch,
            ends_epoch=snapshot.ends_epoch,
            time=round(time.time(), 3),
            metrics=snapshot.metrics,
            scores=scores,
            hparams=snapshot.hparams,
            policy=self._policy,
            state=contents.file_names(snapshot),
            files={},
        )
        waits = snapshot.wait_for_history, snapshot.wait_for_shards
        return self._write(snapshot, 0, lambda writers: self._commit(manifest, writers, *waits))

    def save_shards(self, snapshot: Snapshot, rank: int) -> Report | Future[Report]:
        self.wait()
        name = base_name(snapshot.step, snapshot.epoch, snapshot.ends_epoch)
        return self._write(snapshot, rank, lambda writers: self.shelf.write_partial(name, writers))

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def close(self, timeout: float) -> None:
        if self._staging is not None:
            self._staging.release()
        if self._mirror is not None:
            self._mirror.close(timeout)

    def _write(self, snapshot: Snapshot, rank: int, work: Callable[[Writers], T]) -> T | Future[T]:
        if self._staging is None:
            return work(contents.live_writers(snapshot, rank))
        done: Future[T] = Future()
        writers = contents.staged_writers(snapshot, rank, self._staging)

        def work_in_background() -> None:
            try:
                result = work(writers)
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(result)

        # A daemon, so that a second Ctrl-C need not wait. Any other exit does wait.
        self._thread = threading.Thread(
            target=work_in_background, name="traincore-checkpoint", daemon=True
        )
        self._thread.start()
        return done

    def _commit(
        self,
        manifest: Manifest,
        writers: Writers,
        wait_for_history: Callable[[], None],
        wait_for_shards: Callable[[], Sequence[Report]],
    ) -> Checkpoint:
        def wait_for_the_rest() -> Report:
            wait_for_history()
            return {name: file for report in wait_for_shards() for name, file in report.items()}

        manifest = self.shelf.commit(manifest, writers, wait_for_the_rest)
        self.kept = [*self.shelf.still_there(self.kept), manifest]
        reasons = self._rotate(self._policy)
        if self._mirror is not None:
            self._mirror.notify()
        rank = ranks_of(self.kept, self._policy).get(manifest.name)
        return self.shelf.checkpoint(manifest, reasons[manifest.name], rank)

    def _rotate(self, policy: Policy) -> dict[str, list[str]]:
        """Returns why the others stay."""
        reasons = reasons_to_keep(self.kept, policy)
        for manifest in self.shelf.surplus(self.kept, reasons):
            self.shelf.delete(manifest)
        self.kept = [manifest for manifest in self.kept if manifest.name in reasons]
        return reasons


def load(path: Path, meshes: Sequence[Any]) -> Snapshot:
    if path.parent.name != "checkpoints" and not (path / FILE_NAME).exists():
        raise CheckpointError(
            f"{path} is not a checkpoint: it has no {FILE_NAME}. "
            "Name a run's folder, or one of the folders in its checkpoints."
        )
    return contents.load(path, meshes)
