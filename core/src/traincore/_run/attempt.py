"""One start of a run: wiring its parts together, and shutting them down in order."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from traincore._checkpointing.assembly import for_resume
from traincore._checkpointing.on_change import OnChange
from traincore._checkpointing.rank_saves import RankSaves
from traincore._checkpointing.reader import CheckpointReader
from traincore._checkpointing.restore import restore
from traincore._checkpointing.resume_point import ResumePoint, find_resume_point
from traincore._checkpointing.saved_ranks import saved_ranks
from traincore._checkpointing.saver import Saver
from traincore._checkpointing.snapshots import (
    LoopState,
    SnapshotBuilder,
    local_snapshot,
)
from traincore._checkpointing.step_watch import StepWatch
from traincore._compat.dataloader import is_waiting_for_worker
from traincore._data.resumer import LoaderResumer
from traincore._folder.provenance import script_checksum
from traincore._folder.rewinds import skips_of
from traincore._loop.boundaries import Boundaries
from traincore._loop.counter import PassCounter
from traincore._loop.fast_forward import FastForward
from traincore._loop.loop import Loop
from traincore._loop.pass_settings import PassSettings
from traincore._loop.requests import Requests
from traincore._loop.user_loop import UserLoop
from traincore._metrics.recorder import Recorder
from traincore._plugins.control import BoundHooks
from traincore._plugins.manager import PluginManager
from traincore._ranks.agreement import on_every_rank
from traincore._ranks.base import SingleProcess
from traincore._ranks.group import END, ProcessGroup
from traincore._resume_check.check import ResumeCheck
from traincore._run.outputs import RankZeroOutputs
from traincore._run.settings import Settings
from traincore._run.shutdown import Shutdown
from traincore._signals import SignalHandler
from traincore._state import entries
from traincore._state.first_steps import undoing_first_steps
from traincore._state.layout import Layout
from traincore._state.registry import StateRegistry
from traincore._state.skipped import capturer
from traincore._types.checkpoints import Snapshot
from traincore._types.events import Alert, Outcome
from traincore._types.position import Position
from traincore._utils.garbage import collector_paused
from traincore._utils.messages import describe, redact, warn

_START = "the start of the run"


class Attempt:
    """Everything that lives from entering a `Run` to leaving it."""

    loop: Loop
    user_loop: UserLoop
    run_id: str
    on_change: OnChange
    common_plugins: set[str]
    """The names of the plugins that every rank has."""
    _rank_saves: RankSaves

    def __init__(
        self,
        settings: Settings,
        plugins: PluginManager,
        hooks: BoundHooks,
        registry: StateRegistry,
    ) -> None:
        self.position = Position()
        self.requests = Requests()
        self.registry = registry
        self.resumed: ResumePoint | None = None
        self.outcome: Outcome | None = None
        self._settings = settings
        self._plugins = plugins
        self._hooks = hooks
        self._signals = SignalHandler(settings.grace, self.requests.mark_due, is_waiting_for_worker)
        self._ranks = SingleProcess()
        self._saver: Saver | None = None
        self._outputs: RankZeroOutputs | None = None
        self._only_evaluated = False
        self._skip_counts: dict[int, int] = {}
        self._held = ExitStack()

    def open(self, world_size: int, batch_outputs: dict[str, Any]) -> None:
        """Restore the state and start to write. Whatever is refused changes nothing on disk."""
        if world_size > 1:
            self._ranks = ProcessGroup(self.position, self._signals, self._settings.rank_timeout)
        opened = None
        try:
            if self._ranks.rank == 0:
                self._outputs = RankZeroOutputs(
                    self._settings, self._plugins, self.position, self._held
                )
            self._held.callback(self.registry.close_checkpoint)
            for name, thing in self.registry.state.items():
                self._show_to_store(name, thing)
            with collector_paused():
                self._resume()
                self._check_state_can_be_saved()
            names = self._ranks.exchange(_START, {plugin.name for plugin in self._plugins.named})
            self.common_plugins = set.intersection(*names)
            self._signals.install()
            self._held.callback(self._signals.uninstall)
            self._open_outputs()
            opened = self._outputs
            self._build_loop(batch_outputs)
        except BaseException as error:
            with self._held:
                self._ranks.leave(describe(error))
                if opened is not None:
                    shutdown, timeout = Shutdown(error, self._signals), self._settings.close_timeout
                    opened.close(
                        shutdown, partial(self._outcome, shutdown), timeout, has_trained=False
                    )
                self._ranks.disconnect(timeout=0)
            raise

    def add_state(self, name: str, thing: object) -> None:
        """Add an entry. On the way to a checkpoint's position it is restored too."""
        if name in self.registry.state or self._saver is None:
            self.registry.add(name, thing)  # it refuses another object under the same name
            return
        entries.check_entries({name: thing})
        self._show_to_store(name, thing)
        applied = self.on_change.restore_and_compare(
            {name: thing}, partial(self.registry.add, name, thing)
        )
        if (fast_forward := self.loop.counter.fast_forward) is not None:
            for each in sorted({name, *applied}):
                fast_forward.include_entry(each)
        if applied and self._outputs is not None:
            self._outputs.verifier.cancel()

    def alert(self, text: str) -> None:
        text = redact(text)
        if self._outputs is None:
            self._ranks.post("alert", text)
        else:
            self._outputs.post_mortem.note("alert", text)
            self._outputs.send_event(Alert, text=text)

    def close(self, error: BaseException | None) -> None:
        """Close every part, whichever of them raises. `error` is what ended the script."""
        self._signals.note_exception(error)
        signals, shutdown = self._signals, Shutdown(error, self._signals)
        outcome, outputs = partial(self._outcome, shutdown), self._outputs
        with self._held, signals.shielded():
            is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
            if is_clean:
                shutdown.call(self._finish_loop)
            self.user_loop.flush()
            ending = self._how_it_ended(shutdown)
            self.loop.release()
            shutdown.call(self.on_change.close)
            is_together = is_clean or self.loop.boundaries.is_leaving_together
            if is_together:
                self.loop.resume_check.flush()
            else:
                if not signals.hurried:  # the ranks' shards need the channel to be committed
                    shutdown.call(self.loop.boundaries.let_commit_end)
                self._leave_ranks(shutdown)  # early, because the others may wait in a collective
            if self._saver is not None and not signals.hurried and (is_together or outputs):
                shutdown.call(self.loop.boundaries.wait_for_commit)
                shutdown.call(self._saver.close)
            for call in self._hooks.end_run(outcome):
                shutdown.call(call)
            if is_together:
                if shutdown.error is None:
                    shutdown.call(partial(self._ranks.exchange, END, None))
                self._leave_ranks(shutdown)
            timeout = 0 if signals.hurried else self._settings.close_timeout
            if outputs is not None:
                if self._only_evaluated:
                    ending["evaluated_until"] = outputs.dispatcher.last_number
                outputs.close(shutdown, outcome, timeout, **ending)
            patience = 0 if signals.hurried else timeout + self._settings.rank_timeout
            shutdown.call(partial(self._ranks.disconnect, patience))
            self.outcome = outcome()
            if outputs is not None:
                shutdown.call(outputs.raise_errors)
        if (replacement := shutdown.to_raise()) is not None:
            raise replacement

    def release(self) -> None:
        """After `close`, let go of the user's objects, so that they are freed with the `Run`.

        The parts refer to each other, so they last until a garbage collection. Till then they would
        hold a model's memory, and a loader's worker that collects a process group hangs.
        """
        self.registry.release()
        self._hooks.release()
        self.loop.resume_check.release()
        self.loop.timers.clear()
        self.loop.added_loaders.clear()
        self.user_loop.release()

    # Opening

    def _show_to_store(self, name: str, thing: object) -> None:
        if self._plugins.store is not None:
            self._plugins.store_hooks.inspect_entry(
                name=name, entry=thing, capture=capturer(name, thing), step=self.position.step
            )

    def _resume(self) -> None:
        settings, ranks = self._settings, self._ranks
        earlier = ranks.broadcast(_START, lambda: self._outputs.earlier if self._outputs else None)
        if earlier is not None and settings.resume != "restart":
            self._skip_counts = skips_of(earlier)
        reader, live = None, Layout(self.registry.state)
        if self._plugins.store is not None:
            self._rank_saves = RankSaves(ranks, live)
            assemble = partial(for_resume, live=live, ranks=ranks)
            reader = CheckpointReader(self._plugins.store_hooks, live, assemble, ranks)
        point = find_resume_point(settings.folder, settings.resume, reader, earlier)
        compare = partial(OnChange, settings.on_change, settings.hparams, ranks)
        if point is not None:
            live.forget_contents()
            self.on_change = compare(point.snapshot, was_completed=point.was_completed)
            self.resumed = restore(point, self.registry, self.on_change)
            self.position.step, self.position.epoch = point.snapshot.step, point.snapshot.epoch
            return
        self.on_change = compare()
        if reader is not None:
            with undoing_first_steps():
                self.on_change.restore_and_compare(self.registry.state, restore=lambda: None)
        if earlier is not None and settings.resume != "restart" and ranks.rank == 0:
            warn(
                f"no checkpoint to resume from in {settings.folder}, so the run starts again from "
                "step 1. The earlier records stay in its history folder."
            )

    def _check_state_can_be_saved(self) -> None:
        if (store := self._plugins.store) is None:
            return
        loop = LoopState(step=self.position.step, epoch=self.position.epoch, metrics={}, saved={})

        def check() -> Snapshot:
            with undoing_first_steps():
                trial = local_snapshot(self.registry, loop, self._settings.hparams)
            self._plugins.store_hooks.check_snapshot(snapshot=trial)
            return trial

        trial = on_every_rank(self._ranks, _START, check)
        self._rank_saves.prepare(store, self._settings.folder, trial, self.registry.state)

    def _open_outputs(self) -> None:
        if (outputs := self._outputs) is not None:
            hparams = self.on_change.hparams_in_force()
            outputs.open(self.resumed, hparams, self._ranks.size, self.requests)
            self._ranks.connect(outputs.dispatcher.write, outputs.dispatcher.send_event)
            self._ranks.listen("alert", lambda rank, text: self.alert(f"rank {rank}: {text}"))
            self._ranks.listen("traceback", outputs.post_mortem.write_traceback)

    def _build_loop(self, batch_outputs: dict[str, Any]) -> None:
        position, requests, registry = self.position, self.requests, self.registry
        ranks, resumed, outputs = self._ranks, self.resumed, self._outputs
        check = ResumeCheck(position, registry, ranks, outputs.verifier if outputs else None)
        self.run_id, attempt, redone_steps = ranks.broadcast(_START, self._facts_of_rank_zero)
        check.expect(redone_steps)
        watch = StepWatch(registry.state, position)
        if self._plugins.store is not None:
            builder = SnapshotBuilder(
                registry=registry,
                ranks=ranks,
                rank_saves=self._rank_saves,
                run_id=self.run_id,
                attempt=attempt,
                on_change=self.on_change,
                watch=watch,
                dispatcher=outputs.dispatcher if outputs else None,
            )
            store, folder = self._plugins.store_hooks, self._settings.folder
            newest = resumed.checkpoint if resumed else None
            self._saver = Saver(store, folder, builder, position, newest)
        recorder = Recorder(position, ranks)
        fast_forward = FastForward(resumed, registry, recorder, requests) if resumed else None
        loaders = LoaderResumer(
            registry,
            self._signals,
            fast_forward.saved["loaders"] if fast_forward else None,
            is_saved=self._saver is not None,
        )
        if resumed is not None:
            loaders.note_ranks(saved_ranks(resumed.snapshot), ranks.size)
        boundaries = Boundaries(
            hooks=self._hooks,
            position=position,
            requests=requests,
            signals=self._signals,
            saver=self._saver,
            ranks=ranks,
            max_steps=self._settings.max_steps,
            raise_background_errors=self._raise_errors,
            has_metric_objects=recorder.has_metric_objects,
            outside=outputs.outside if outputs else None,
        )
        self.loop = Loop(
            hooks=self._hooks,
            outputs=batch_outputs,
            position=position,
            requests=requests,
            recorder=recorder,
            registry=registry,
            loaders=loaders,
            boundaries=boundaries,
            counter=PassCounter(position, registry, fast_forward, boundaries.stop_if_asked),
            pass_settings=PassSettings(resumed),
            resume_check=check,
            skip_counts=self._skip_counts,
            ranks=ranks,
        )
        self.user_loop = UserLoop(self.loop)
        self.loop.added_loaders.before_draw = self.user_loop.before_draw
        if self._saver is not None:
            self._held.callback(watch.close)
            watch.start(self.loop.timers.add)
        if resumed is not None:
            self.loop.timers.add(partial(self._after_first_resumed_step, resumed), step=0)

    def _after_first_resumed_step(self, resumed: ResumePoint) -> None:
        resumed.snapshot.internal.get("gradients", {}).clear()  # no rollback needs them any more
        self.on_change.report()
        if self._outputs is not None:
            self._outputs.run_file.set_hparams(self.on_change.hparams_in_force())

    def _facts_of_rank_zero(self) -> tuple[str, int, list[int]]:
        """The run's id, the attempt's number, and the steps with which to check the resume."""
        outputs, resumed, steps = self._outputs, self.resumed, []
        assert outputs is not None
        if resumed is not None:
            is_comparable = resumed.is_own and saved_ranks(resumed.snapshot) == self._ranks.size
            is_meant_to_differ = self.on_change.has_applied or resumed.has_gone_back
            attempt = resumed.attempt if is_comparable and not is_meant_to_differ else None
            steps = outputs.verifier.expect(attempt, resumed.snapshot.step)
        return outputs.run_file.run_id, outputs.run_file.attempt, steps

    # Running and closing

    def _raise_errors(self) -> None:
        self._ranks.raise_error()
        if self._outputs is not None:
            self._outputs.raise_errors()

    def _finish_loop(self) -> None:
        self.user_loop.finish(is_same_command=bool(self.resumed and self.resumed.is_same_command))
        if (drafts := self.loop.finish()) is not None:
            self._only_evaluated = True
            earlier = self._outputs.evaluations if self._outputs else None
            for draft in earlier.new_among(drafts) if earlier else drafts:
                self._ranks.write(draft)

    def _how_it_ended(self, shutdown: Shutdown) -> dict[str, Any]:
        """The arguments of `RunFileWriter.end`, besides the outcome."""
        ending: dict[str, Any] = {"has_trained": self.loop.counter.fast_forward is None}
        is_at_resume = self.resumed is not None and not self.position.steps_begun
        if is_at_resume and self.loop.has_run_empty_pass and shutdown.blame_empty_pass():
            ending["failed_in_empty_pass"] = script_checksum()
        return ending

    def _leave_ranks(self, shutdown: Shutdown) -> None:
        def leave() -> None:
            failure = None if shutdown.error is None else describe(shutdown.error)
            if cause := self._ranks.leave(failure):
                shutdown.blame_rank(cause)

        if self._ranks.rank and shutdown.error is not None:
            self._ranks.post("traceback", self._outcome(shutdown).traceback, to_all=False)
        shutdown.call(leave)

    def _outcome(self, shutdown: Shutdown) -> Outcome:
        status, reason, traceback = shutdown.status(self.requests.stop)
        return Outcome(
            status,
            step=self.position.step,
            epoch=self.position.epoch,
            reason=reason,
            traceback=traceback,
            checkpoint=self._saver.newest if self._saver else None,
            best=self._saver.best if self._saver else None,
            resume_check=self._outputs.resume_check if self._outputs else None,
        )
