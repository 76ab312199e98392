"""The `checkpoint` plugin: its options, and the hooks that tie its parts to a run."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import traincore
from traincore import (
    Checkpoint,
    ConfigError,
    DamagedCheckpointError,
    Outcome,
    Run,
    Snapshot,
    hookimpl,
    option,
    split_name,
)
from traincore_checkpoint import _contents as contents
from traincore_checkpoint._directory import CheckpointDirectory
from traincore_checkpoint._forking import copy_checkpoint
from traincore_checkpoint._frozen.hint import FrozenHint
from traincore_checkpoint._frozen.saving import FrozenSaver
from traincore_checkpoint._frozen.script import ScriptState
from traincore_checkpoint._mirror import Mirror
from traincore_checkpoint._mirror.publishing import note_mirror, publish
from traincore_checkpoint._overhead import OverheadBudget
from traincore_checkpoint._overlap import OverlappedCopy
from traincore_checkpoint._parameters import likely_saved
from traincore_checkpoint._retention import RetentionPolicy
from traincore_checkpoint._schedule import SaveSchedule
from traincore_checkpoint._scores import CurrentScores
from traincore_checkpoint._staging import StagingBuffer
from traincore_checkpoint._store import CheckpointStore, ShardReport


@dataclass(kw_only=True)
class Checkpoints:
    """Saves when any `every_` option is due, and keeps what any `keep_` option keeps."""

    every_steps: int | None = option(None, help="Save every N steps.", at_least=1)
    every_epochs: int | None = option(1, help="Save at the end of every Nth epoch.", at_least=1)
    every_seconds: float | None = option(
        600, help="Save when this long has passed since the last save.", at_least=0.001
    )
    max_overhead: float | None = option(
        None, help="Save as often as costs this share of training time, such as 0.01."
    )
    keep_last: int = option(3, help="Keep the newest N.", at_least=1)
    monitor: str | None = option(None, help="The metric that picks the best, such as val/loss.")
    mode: Literal["min", "max"] = option("min", help="Whether lower or higher is better.")
    keep_best: int = option(1, help="Keep the best N by monitor.", at_least=0)
    keep_epochs: int | None = option(None, help="Keep the newest N epoch ends.", at_least=0)
    keep_every_steps: int | None = option(
        None, help="Save every N steps, and keep those for ever.", at_least=1
    )
    max_bytes: int | None = option(
        None, help="A disk budget. It never costs the newest, the best or a milestone.", at_least=1
    )
    background: bool = option(True, help="Write from a copy while training goes on.")
    overlap: bool = option(False, help="Make that copy during the next step.")
    frozen: Literal["copy", "share", "skip"] = option(
        "copy", help="Store frozen tensors in each checkpoint, once for the run, or not at all."
    )
    mirror: str | None = option(None, help="An fsspec URL, such as s3://bucket/run, to copy to.")

    saves_own_state: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._scores = CurrentScores()
        self._mirror: Mirror | None = None
        self._mirror_damage: DamagedCheckpointError | None = None
        self._state: Mapping[str, Any] = {}
        self._directory: CheckpointDirectory | None = None
        self._script: ScriptState | None = None
        self._hint: FrozenHint | None = None

    def validate(self) -> None:
        self._script = ScriptState(skips=self.frozen == "skip")
        self._mirror = None if self.mirror is None else Mirror(self.mirror, self.monitor)
        if self.max_overhead is not None and not 0 < self.max_overhead < 1:
            raise ConfigError(
                f"Option 'max_overhead' of plugin 'checkpoint' is {self.max_overhead}. It is a "
                "share of training time, so it must lie between 0 and 1, such as 0.01 for 1%."
            )
        if self.overlap and not self.background:
            raise ConfigError(
                "The checkpoint option overlap=True makes a copy, which background=False forbids. "
                "Drop one of them."
            )
        if self.monitor is not None:
            traincore.check_monitor(self.monitor, plugin="checkpoint")

    def state_dict(self) -> dict[str, Any]:
        return self._scores.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scores.load_state_dict(state)

    # The store

    @hookimpl
    def prepare_folder(self, folder: Path) -> None:
        self._mirror_damage = None
        try:
            if self._mirror is not None:
                self._mirror.fetch(folder)
        except DamagedCheckpointError as error:
            # A restart needs no checkpoint and lists none, so the error waits for a listing.
            self._mirror_damage = error

    @hookimpl
    def inspect_entry(
        self, name: str, entry: object, capture: Callable[[], Any], step: int
    ) -> None:
        assert self._script is not None
        self._script.note_entry(name, entry, capture, step)

    @hookimpl
    def list_checkpoints(self, folder: Path) -> list[Checkpoint]:
        if self._mirror_damage is not None:
            raise self._mirror_damage
        directory = self._directory_of(folder)
        return directory.describe(directory.listing())

    @hookimpl
    def load_checkpoint(self, path: Path, meshes: Sequence[Any]) -> Snapshot:
        return contents.load(path, meshes, self._script)

    @hookimpl
    def check_snapshot(self, snapshot: Snapshot) -> None:
        contents.check(snapshot)

    @hookimpl
    def set_aside_checkpoints(self, folder: Path) -> None:
        self._mirror_damage = None
        CheckpointDirectory(folder).set_aside_all()

    @hookimpl
    def rewind_checkpoints(self, folder: Path, step: int) -> None:
        CheckpointDirectory(folder).set_aside_after(step)

    @hookimpl
    def fork_checkpoint(self, checkpoint: Checkpoint, folder: Path, run_id: str) -> None:
        copy_checkpoint(checkpoint.path, folder, run_id)

    @hookimpl
    def publish_folder(self, folder: Path) -> None:
        publish(folder)

    @hookimpl
    def open_store(self, folder: Path, damaged: Sequence[Checkpoint]) -> None:
        note_mirror(folder, self.mirror)
        self._store = self._new_store(folder, rank=0)
        self._store.open(damaged)
        self._schedule = self._new_schedule()
        self._read_best_scores()

    @hookimpl
    def save_checkpoint(self, snapshot: Snapshot) -> Checkpoint | Future[Checkpoint]:
        scores = dict(self._scores.at(snapshot.step))
        if self._is_late_score(snapshot):
            scores[self.monitor or ""] = snapshot.metrics[self.monitor or ""]
        self._schedule.note_saved(snapshot.step, scores)
        if self._schedule.budget is not None:
            self._schedule.budget.note_started()
        return self._store.save(snapshot, self._state, scores)

    @hookimpl
    def save_shards(self, snapshot: Snapshot, rank: int) -> ShardReport | Future[ShardReport]:
        return self._store.save_shards(snapshot, self._state, rank)

    @hookimpl
    def wait_for_checkpoints(self) -> None:
        self._store.wait()

    @hookimpl
    def close_store(self, timeout: float) -> None:
        self._store.close(timeout)

    # When to save

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._state = run.state
        if run.rank:  # other ranks write their parts, and leave the clock and the scores to rank 0
            self._store = self._new_store(run.folder, run.rank)
            self._schedule = replace(self._new_schedule(), every_seconds=None, budget=None)
        assert self._script is not None
        self._script.note_start()
        if self.frozen == "copy" and not run.rank and not self._store.kept:
            self._hint = FrozenHint(run.state)
        self._monitor = None if run.rank else self.monitor
        self._epoch_began_at = run.step
        self._score_before_hooks: float | None = None
        if split_name(self._monitor or "")[0] == "train":
            run.on("step_end")(self._add_scores)
        if self._monitor or self._scores.at(run.step):  # an earlier start may have left scores
            self._scores.watch_optimizers(run)
        # An optimizer makes its state in its first step.
        run.call_later(lambda: self._store.preallocate(likely_saved(run)), at_step=0)
        self._set_timer(run)

    @hookimpl
    def on_epoch_start(self, run: Run) -> None:
        self._epoch_began_at = run.step

    @hookimpl
    def on_evaluation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        if self._monitor is None or run.repeating:
            return
        if split_name(self._monitor)[0] == run.phase and self._monitor not in run.metrics:
            raise ConfigError(self._describe_missing_monitor(run))
        self._add_scores(run, metrics)

    @hookimpl
    def on_epoch_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        if self._schedule.is_due_after_epoch(run.epoch) or self._schedule.is_due_by_clock():
            run.request_checkpoint()
        if self._monitor is not None:
            self._add_scores(run, metrics)
            self._score_before_hooks = run.metrics.get(self._monitor)

    @hookimpl
    def on_checkpoint_start(self) -> None:
        self._store.start_clock()

    @hookimpl
    def on_checkpoint_saved(self, checkpoint: Checkpoint) -> None:
        if self._hint is not None:
            self._hint.give(self._state, self._store.kept[-1].size)
            self._hint = None
        if self._schedule.budget is not None:
            self._schedule.budget.note_committed(checkpoint.cost or 0)
        if checkpoint.rank is None and checkpoint.step in self._schedule.best_scores:
            self._read_best_scores()  # its parameters were not finite, so its score does not count

    @hookimpl
    def on_run_end(self, run: Run, outcome: Outcome) -> None:
        self._scores.stop_watching()
        self._state, self._hint = {}, None  # a plugin outlives its run, and the model need not
        if run.rank:
            self._store.close(timeout=0)
        if self._monitor is None or outcome in ("failed", "interrupted"):
            return
        if self._monitor not in run.metrics:
            traincore.warn(self._describe_missing_monitor(run))
        elif self.keep_best and self._store.kept and not self._schedule.best_scores:
            traincore.warn(
                f"no checkpoint has a score for {self._monitor!r}. A score must not be NaN, and "
                "must be measured inside run.epochs, after a step and before the next."
            )

    def _directory_of(self, folder: Path) -> CheckpointDirectory:
        """Reused, because it remembers the manifests that it has read."""
        if self._directory is None or self._directory.run_folder != folder.absolute():
            self._directory = CheckpointDirectory(folder, self.monitor)
        return self._directory

    def _policy(self) -> RetentionPolicy:
        return RetentionPolicy(
            **{field.name: getattr(self, field.name) for field in fields(RetentionPolicy)}
        )

    def _new_store(self, folder: Path, rank: int) -> CheckpointStore:
        assert self._script is not None
        directory = self._directory_of(folder)
        overlap = OverlappedCopy.if_supported(warn=not rank) if self.overlap else None
        frozen = FrozenSaver(directory, self._script, rank, overlap)
        return CheckpointStore(
            directory,
            self._policy(),
            staging=StagingBuffer(overlap) if self.background else None,
            frozen=None if self.frozen == "copy" else frozen,
            mirror=None if rank else self._mirror,
        )

    def _new_schedule(self) -> SaveSchedule:
        epochs, seconds, budget = self.every_epochs, self.every_seconds, None
        if self.max_overhead is not None:  # it takes the place of the two defaults
            budget = OverheadBudget(self.max_overhead)
            epochs = None if epochs == Checkpoints.every_epochs and not self.keep_epochs else epochs
            seconds = None if seconds == Checkpoints.every_seconds else seconds
        return SaveSchedule(self._policy(), self.every_steps, epochs, seconds, budget)

    def _read_best_scores(self) -> None:
        self._schedule.best_scores = {}
        for manifest in self._store.kept:
            if manifest.finite is not False:
                self._schedule.note_saved(manifest.step, manifest.scores)

    def _set_timer(self, run: Run) -> None:
        run.call_later(
            partial(self._request_if_due, run),
            at_step=self._schedule.next_due_step(run.step),
            after_seconds=self._schedule.seconds_left(),
        )

    def _request_if_due(self, run: Run) -> None:
        """Another save may have restarted the clock since the timer was set, so check again."""
        if self._schedule.is_due_after_step(run.step):
            run.request_checkpoint(on_all_ranks=True)
        elif self._schedule.is_due_by_clock():
            run.request_checkpoint()
        self._set_timer(run)

    def _add_scores(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._scores.add(run.step, metrics)
        # Before an epoch's first step, the weights will change before they can next be saved.
        can_be_saved = run.step > self._epoch_began_at
        if can_be_saved and self._schedule.is_among_best(run.step, self._scores.at(run.step)):
            run.request_checkpoint()

    def _is_late_score(self, snapshot: Snapshot) -> bool:
        """Whether a later plugin's `on_epoch_end` logged the monitored metric."""
        if not snapshot.ends_epoch or split_name(self.monitor or "")[0] != "epoch":
            return False
        return snapshot.metrics.get(self.monitor or "") != self._score_before_hooks

    def _describe_missing_monitor(self, run: Run) -> str:
        return (
            f"The checkpoint plugin monitors {self.monitor!r}, which was never logged. "
            f"Log it, or choose among: {', '.join(run.metrics) or 'nothing so far'}."
        )
