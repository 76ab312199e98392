"""Saving one attempt's checkpoints: copy, write, commit, rotate, and tell the mirror."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import traincore
from traincore import Checkpoint, Snapshot
from traincore_checkpoint import _contents as contents
from traincore_checkpoint._background import Worker
from traincore_checkpoint._contents import PendingFiles
from traincore_checkpoint._directory import CheckpointDirectory, base_name
from traincore_checkpoint._divergence import describe_divergence, scan_unchecked, with_verdict
from traincore_checkpoint._frozen.saving import FrozenSaver
from traincore_checkpoint._manifest import FileChecksum, Manifest
from traincore_checkpoint._mirror import Mirror
from traincore_checkpoint._non_finite import NonFiniteCounts
from traincore_checkpoint._overhead import SaveCost
from traincore_checkpoint._parameters import parameter_addresses
from traincore_checkpoint._rename_check import check_folders_can_be_renamed
from traincore_checkpoint._retention import EarlierRules, Retention, RetentionPolicy
from traincore_checkpoint._staging import StagingBuffer

T = TypeVar("T")


@dataclass(frozen=True)
class ShardReport:
    """What another rank tells rank 0 once it has written its shards."""

    files: Mapping[str, FileChecksum]
    non_finite: NonFiniteCounts
    features: set[str]
    cost: float


class CheckpointStore:
    """Writes the checkpoints of one attempt. The core lets one save finish before the next."""

    def __init__(
        self,
        directory: CheckpointDirectory,
        policy: RetentionPolicy,
        *,
        staging: StagingBuffer | None,
        frozen: FrozenSaver | None,
        mirror: Mirror | None,
    ) -> None:
        self.kept: list[Manifest] = []
        """The summaries of the checkpoints on disk, oldest first."""
        self._directory = directory
        self._policy = policy
        self._mirror = mirror
        self._staging = staging
        self._frozen = frozen
        self._writer = Worker("traincore-checkpoint")
        self._next_cost: SaveCost | None = None
        self._last_restart = self._last_rewind = 0
        self._earlier_rules: EarlierRules = {}
        self._has_warned_of_divergence = False

    def open(self, damaged: Sequence[Checkpoint]) -> None:
        """Finish whatever a kill cut short. Only rank 0 calls this."""
        directory = self._directory
        check_folders_can_be_renamed(
            directory.path if directory.path.is_dir() else directory.run_folder
        )
        for checkpoint in damaged:
            directory.set_aside_damaged(checkpoint.path)
        directory.clear_unfinished()
        directory.set_aside_superseded()
        self.kept = directory.manifests()
        # The manifests still know of a restart if run.json was lost.
        self._last_restart = max([directory.last_restart(), *(m.last_restart for m in self.kept)])
        self._last_rewind = max([0, *directory.rewinds(), *(m.last_rewind for m in self.kept)])
        if self.kept and self.kept[-1].finite is not None:  # unchecked ones wait for a save
            self._rotate(Retention.of(self.kept))
        self._earlier_rules = Retention.of(self.kept, self._policy).earlier_rules
        self._warn_if_diverged()
        if self._mirror is not None:
            self._mirror.start(directory.run_folder, self._last_restart)

    def preallocate(self, state: Mapping[str, Any]) -> None:
        if self._staging is not None and self._frozen is None:  # else most may never be staged
            self._staging.preallocate(state)

    def start_clock(self) -> None:
        """From now on, training is waiting for the next save."""
        self._next_cost = SaveCost()

    def save(
        self, snapshot: Snapshot, state: Mapping[str, Any], scores: Mapping[str, float]
    ) -> Checkpoint | Future[Checkpoint]:
        """`state` holds the live objects from which the snapshot was taken."""
        self.wait()
        name = base_name(snapshot.step, snapshot.epoch, snapshot.ends_epoch)
        manifest = Manifest(
            name=name,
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
            last_restart=self._last_restart,
            last_rewind=self._last_rewind,
        )
        commit = partial(
            self._commit,
            manifest,
            wait_for_history=snapshot.wait_for_history,
            wait_for_shards=snapshot.wait_for_shards,
        )
        return self._write(snapshot, state, 0, commit)

    def save_shards(
        self, snapshot: Snapshot, state: Mapping[str, Any], rank: int
    ) -> ShardReport | Future[ShardReport]:
        self.wait()
        name = base_name(snapshot.step, snapshot.epoch, snapshot.ends_epoch)

        def write(files: PendingFiles, cost: SaveCost) -> ShardReport:
            checksums = self._directory.write_partial(name, files.writers)
            return ShardReport(checksums, files.non_finite, files.features, cost.seconds())

        return self._write(snapshot, state, rank, write)

    def wait(self) -> None:
        self._writer.wait()

    def close(self, timeout: float) -> None:
        self._writer.close()
        if self._staging is not None:
            self._staging.release()
        if self._mirror is not None:
            self._mirror.close(timeout)

    def _write(
        self,
        snapshot: Snapshot,
        state: Mapping[str, Any],
        rank: int,
        write: Callable[[PendingFiles, SaveCost], T],
    ) -> T | Future[T]:
        cost, self._next_cost = self._next_cost or SaveCost(), None
        addresses = parameter_addresses(state, snapshot.state)
        name = base_name(snapshot.step, snapshot.epoch, snapshot.ends_epoch)
        frozen = self._frozen
        take_out = None if frozen is None else partial(frozen.take_out, state=state, folder=name)
        files = contents.prepare_files(snapshot, rank, addresses, self._staging, take_out)
        if (staging := self._staging) is None:
            return write(self._with_shared(files), cost)

        def finish() -> T:
            cost.note_writing_begins(staging.finish_copy())
            try:
                return write(self._with_shared(files), cost)
            finally:
                staging.drop_sources()

        cost.note_training_goes_on()
        return self._writer.submit(finish)

    def _with_shared(self, files: PendingFiles) -> PendingFiles:
        if self._frozen is None:
            return files
        shared = self._frozen.finish(files.non_finite, files.features)
        return replace(files, writers={**files.writers, **shared})

    def _commit(
        self,
        draft: Manifest,
        files: PendingFiles,
        cost: SaveCost,
        wait_for_history: Callable[[], None],
        wait_for_shards: Callable[[], Sequence[ShardReport]],
    ) -> Checkpoint:
        directory = self._directory
        name = directory.unused_name(draft.name)

        def make_manifest(checksums: dict[str, FileChecksum]) -> Manifest:
            wait_for_history()
            reports = wait_for_shards()
            cost.note_other_ranks(report.cost for report in reports)
            for report in reports:
                checksums |= report.files
                files.non_finite.add(report.non_finite)
                files.features.update(report.features)
            if files.non_finite.nans.total() or files.non_finite.infinities.total():
                self.kept = scan_unchecked(directory.path, self.kept, files.is_parameter)
            features = frozenset(files.features)
            manifest = replace(
                draft,
                name=name,
                files=checksums,
                earlier_rules=self._earlier_rules,
                features=features,
            )
            return with_verdict(manifest, files.non_finite, self.kept)

        manifest = directory.commit(name, files.writers, make_manifest)
        self.kept = [*directory.existing(self.kept), manifest.summary()]
        retention = Retention(self._policy, manifest.earlier_rules)
        reasons = self._rotate(retention)
        self._warn_if_diverged()
        if self._mirror is not None:
            self._mirror.notify()
        rank = retention.ranks(self.kept).get(manifest.name)
        checkpoint = directory.describe_one(manifest, reasons[manifest.name], rank)
        return replace(checkpoint, cost=cost.seconds())

    def _rotate(self, retention: Retention) -> dict[str, list[str]]:
        """Delete the checkpoints that nothing keeps, and return why each of the others stays."""
        reasons = retention.reasons_to_keep(self.kept, set())
        # A look for each pin costs a system call, so it is made only if something is to go.
        names = (manifest.name for manifest in self.kept)
        if len(reasons) < len(self.kept) and (pinned := self._directory.pinned(names)):
            reasons = retention.reasons_to_keep(self.kept, pinned)
        for manifest in self._directory.deletable(self.kept, reasons):
            if not self._directory.delete(manifest):
                reasons[manifest.name] = ["pinned"]
        self.kept = [manifest for manifest in self.kept if manifest.name in reasons]
        return reasons

    def _warn_if_diverged(self) -> None:
        if self.kept and self.kept[-1].finite is False and not self._has_warned_of_divergence:
            self._has_warned_of_divergence = True
            traincore.warn(describe_divergence(self._directory.path, self.kept))
