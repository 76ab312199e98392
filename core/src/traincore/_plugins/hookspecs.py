"""The hooks, in four families. These docstrings are the hook reference.

An implementation is marked with `traincore.hookimpl` and takes any subset of the arguments.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pluggy

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from concurrent.futures import Future
    from pathlib import Path

    from traincore._history.sink_info import SinkInfo
    from traincore._types.checkpoints import Checkpoint, Snapshot
    from traincore._types.events import Event, Outcome
    from traincore._types.records import Record

PROJECT = "traincore"
hookspec = pluggy.HookspecMarker(PROJECT)
"""Marks a method as the specification of a hook that one plugin offers to others."""
hookimpl = pluggy.HookimplMarker(PROJECT)
"""Marks a method as a hook's implementation. It takes pluggy's options, such as `wrapper=True`."""

RunT = TypeVar("RunT")
"""Always `traincore.Run`, which this package is too low to import."""


class SetupHooks:
    """Called as a `Run` is made, before any plugin's `validate`. Any plugin may have them."""

    @hookspec(historic=True)
    def add_hookspecs(self, plugin_manager: pluggy.PluginManager) -> None:
        """Offer hooks to other plugins, with `plugin_manager.add_hookspecs(YourSpecs)`.

        Mark each with `@traincore.hookspec`, and call it through `plugin_manager.hook`. Its
        implementations run on the caller's thread, whichever order the plugins were named in.
        This hook is called as the plugin is registered, so it cannot be wrapped.
        """

    @hookspec
    def configure_run(
        self, arguments: dict[str, Any], plugin_manager: pluggy.PluginManager
    ) -> None:
        """Change the run's `arguments` in place, or unregister plugins, before either is used.

        `arguments` has `folder`, `resume`, `on_change`, `max_steps`, `grace`, `close_timeout`,
        `rank_timeout` and `strict`, as the script gave them.
        """


class ControlHooks(Generic[RunT]):
    """Called on the training thread, in the order the plugins were named. An error stops the run.

    Each `metrics` is a mapping by full name, such as `val/loss`. It also answers to the bare name.
    A plugin that has `state_dict` and `load_state_dict` is saved with each checkpoint, and restored
    before `on_run_start`.
    """

    @hookspec
    def on_run_start(self, run: RunT) -> None:
        """The run was entered, and any state is restored. Called in every attempt."""

    @hookspec
    def on_epoch_start(self, run: RunT) -> None:
        """An epoch begins. Called again for an epoch that is resumed in its middle."""

    @hookspec
    def on_step_start(self, run: RunT) -> None:
        """A step begins. Its first batch is fetched, and `run.step` counts it."""

    @hookspec
    def on_batch_start(self, run: RunT, batch: Any) -> None:
        """A training or evaluation batch is about to be yielded. `run.phase` tells which."""

    @hookspec
    def on_batch_end(self, run: RunT, batch: Any) -> None:
        """The loop's body is done with the batch. `run.outputs` is emptied after this."""

    @hookspec
    def on_step_end(self, run: RunT, metrics: Mapping[str, float]) -> None:
        """A step is done. What is logged here joins its record.

        Reading a value from `metrics` may wait for the device.
        """

    @hookspec
    def on_evaluation_start(self, run: RunT) -> None:
        """An evaluation pass begins. `run.repeating` tells if a resume is only repeating it."""

    @hookspec
    def on_evaluation_finishing(self, run: RunT) -> None:
        """The pass has no more batches. What is logged here still joins its record."""

    @hookspec
    def on_evaluation_end(self, run: RunT, metrics: Mapping[str, float]) -> None:
        """The pass's record is made, with these means. `run.phase` is still the pass's name."""

    @hookspec
    def on_epoch_end(self, run: RunT, metrics: Mapping[str, float]) -> None:
        """An epoch is done. What is logged here joins its record."""

    @hookspec
    def on_checkpoint_start(self, run: RunT) -> None:
        """This boundary is about to be saved. `run.request_stop(..., save=False)` cancels that."""

    @hookspec
    def on_checkpoint_saved(self, run: RunT, checkpoint: Checkpoint) -> None:
        """A checkpoint was committed. For a background save, this comes at a later boundary."""

    @hookspec
    def on_run_end(self, run: RunT, outcome: Outcome) -> None:
        """The attempt is over. Called on each plugin that started, whatever the others raise."""


class StoreHooks:
    """Called on the training thread, or with no live run at all. An error stops the run.

    A run has one store, which may also have control hooks. It needs `save_checkpoint`,
    `list_checkpoints` and `load_checkpoint`; the rest are optional. The core saves after the last
    epoch, at a stop or a signal, and when any hook calls `run.request_checkpoint()`: so a store
    that saves on a schedule asks for that from a control hook. `traincore.load` makes the store
    with its default options, and calls only `list_checkpoints` and `load_checkpoint`.

    Another plugin may implement the optional hooks too. It may also join those three, as a wrapper
    or with `tryfirst` or `trylast`, and does not become a second store by that.
    """

    @hookspec
    def prepare_folder(self, folder: Path) -> None:
        """Bring in what the run needs from elsewhere. Called first, on rank 0, with no lock held.

        The folder may not exist yet. Take `traincore.lock_run` to write to it.
        """

    @hookspec
    def inspect_entry(
        self, name: str, entry: object, capture: Callable[[], Any], step: int
    ) -> None:
        """Look at an entry of the state as the script made it, before anything is restored into it.

        Called on every rank: with `step` 0 as the run is entered, and by `run.add_state`.
        `capture()` returns what a snapshot would hold for the entry. Change nothing.
        """

    @hookspec(firstresult=True)
    def list_checkpoints(self, folder: Path) -> Sequence[Checkpoint] | None:
        """Return the committed checkpoints of the run in this folder, oldest first.

        Include damaged ones, so that a run never silently starts again. The folder may not exist
        yet. Change nothing.
        """

    @hookspec(firstresult=True)
    def load_checkpoint(self, path: Path, meshes: Sequence[Any]) -> Snapshot | None:
        """Verify the checkpoint and return what was saved, with tensors on the CPU.

        Raise `DamagedCheckpointError` to have an older one tried. Change nothing. Called on every
        rank. A saved `DTensor` comes back sharded over the one of `meshes` that is like its own,
        or whole if none is. A store that sets `snapshot.load_own` may leave it unread instead.
        """

    @hookspec
    def check_snapshot(self, snapshot: Snapshot) -> None:
        """Raise `StateError` if this could not be saved. Called before the disk is touched."""

    @hookspec
    def set_aside_checkpoints(self, folder: Path) -> None:
        """For `resume="restart"`: move the checkpoints to where they are not listed. Delete none.

        The folder is locked. A kill half-way must not leave only older ones to be resumed from.
        """

    @hookspec
    def rewind_checkpoints(self, folder: Path, step: int) -> None:
        """For `traincore.rewind`: move the checkpoints of later steps aside. Delete none.

        The folder is locked, and `read_run(folder).rewinds` has the rewind already. If a kill cuts
        this short, `list_checkpoints` must leave the rest of them out by that entry.
        """

    @hookspec
    def fork_checkpoint(self, checkpoint: Checkpoint, folder: Path, run_id: str) -> None:
        """For `traincore.fork`: copy a checkpoint into a new run's folder, with that run's id."""

    @hookspec
    def publish_folder(self, folder: Path) -> None:
        """A command has changed a run that is not live: update any copy that is kept elsewhere.

        The folder is locked. The store has its default options, and should warn and not raise.
        """

    @hookspec
    def open_store(self, folder: Path, damaged: Sequence[Checkpoint]) -> None:
        """The folder is locked and the run will start: set the damaged aside, and tidy up."""

    @hookspec(firstresult=True)
    def save_checkpoint(
        self, folder: Path, snapshot: Snapshot
    ) -> Checkpoint | Future[Checkpoint] | None:
        """Save the snapshot. Return the checkpoint, or a future of it to commit in the background.

        Call `snapshot.wait_for_history()` before committing. A future that fails stops the run at
        the next boundary.
        """

    @hookspec(firstresult=True)
    def save_shards(self, folder: Path, snapshot: Snapshot, rank: int) -> Any:
        """Write this rank's shards of the `DTensor`s in the state. Called on every rank but 0.

        Return a report, or a future of one, for rank 0's `snapshot.wait_for_shards()`. Of the other
        store hooks, those ranks call only those that inspect, list, load and check.

        Rank 0 gathers all else that differs between the ranks, unless the store has the attribute
        `saves_own_state = True` and every rank sees the folder. Then this hook is called at every
        save, and must also write `snapshot.own_state` and `snapshot.internal`.
        """

    @hookspec
    def wait_for_checkpoints(self) -> None:
        """Block until all background work is done."""

    @hookspec
    def close_store(self, outcome: Outcome, timeout: float) -> None:
        """The journal and `run.json` are final. Finish within `timeout` seconds."""


class SinkHooks:
    """Called on a thread of the sink's own, on rank 0 only. An error never reaches training.

    A call that raises is reported once and made again after a pause, so make each safe to
    repeat. The pause doubles from 0.25 to 30 seconds, unless the exception has a `retry_after` in
    seconds. Nothing else is delivered meanwhile, so never raise for a value that the back end
    will always refuse: correct it or skip it. A sink has no control or store hooks.

    A sink that writes nowhere but in the run's folder can set `is_local = True`. A rewind, a fork
    or a report then opens it at once, as a replay does, with none of the script's options.

    A plugin whose sink hooks are all wrappers is not a sink. It wraps each sink's calls, on that
    sink's thread, and its error counts as that sink's. A sink's own wrappers wrap only itself.
    """

    @hookspec(firstresult=True)
    def open_sink(self, info: SinkInfo) -> int | None:
        """Get ready. No other hook is called until this succeeds.

        Return the number of the last record that the sink already has, to be sent all later ones:
        0 for the whole history, `info.cut` for none of the past. None means `info.delivered`.

        A resume goes back to its checkpoint, and the records after `info.cut` are made anew, with
        the same numbers. Delete the old ones here. If the back end cannot delete, skip the steps
        and values that it holds when they come again. After a kill, those may also include a batch
        that follows `info.delivered`.
        """

    @hookspec
    def write_records(self, records: Sequence[Record]) -> None:
        """Take the next records, in order. Repeated until it succeeds, so none is skipped.

        A batch has from one to a few thousand records. Those that a sink missed are read from the
        journal, which keeps no media, so a record may have no values at all.
        """

    @hookspec
    def handle_event(self, event: Event) -> None:
        """Take an event, in its place among the records. Dropped after five failures.

        Ignore the kinds that you do not know. Those of earlier attempts are not sent again.
        """

    @hookspec
    def flush_sink(self) -> None:
        """Send what was held back. Called after each round of deliveries, even an empty one.

        A round comes about once a second for a sink that has `handle_event`, and every two seconds
        for the others.
        """

    @hookspec
    def close_sink(self, outcome: Outcome) -> None:
        """Finish within `info.time_left()`. Called once, also if records are still undelivered.

        It is not called if `open_sink` never succeeded, and it is not repeated if it raises. A run
        that is resumed opens a new instance of the sink, with the same `info.run_id`.
        """


def hooks_of(family: type) -> tuple[str, ...]:
    """The names of a family's hooks, in the order of their specifications."""
    return tuple(name for name in vars(family) if not name.startswith("_"))


FAMILIES = {"setup": SetupHooks, "control": ControlHooks, "store": StoreHooks, "sink": SinkHooks}
FAMILY_OF_HOOK = {hook: name for name, family in FAMILIES.items() for hook in hooks_of(family)}
