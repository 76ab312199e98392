"""One start of a run: putting its parts together, and taking them apart again."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from traincore._checkpointing import snapshots
from traincore._checkpointing.restore import restore
from traincore._checkpointing.resume_point import ResumePoint
from traincore._checkpointing.saver import Saver
from traincore._data.resumer import LoaderResumer
from traincore._loop.boundaries import Boundaries
from traincore._loop.counter import PassCounter
from traincore._loop.fast_forward import FastForward
from traincore._loop.loop import Loop
from traincore._loop.requests import Requests
from traincore._metrics.recorder import Recorder
from traincore._plugins.hooks import Hooks
from traincore._plugins.manager import Plugin
from traincore._ranks.base import SingleProcess
from traincore._ranks.group import END, ProcessGroup
from traincore._run.outputs import RankZeroOutputs
from traincore._run.settings import Settings
from traincore._run.shutdown import Shutdown
from traincore._signals import SignalHandler
from traincore._state.registry import StateRegistry
from traincore._types.checkpoints import Checkpoint, Snapshot
from traincore._types.events import Alert, CheckpointSaved, Outcome
from traincore._types.position import Position, ProgressWatch
from traincore._utils.messages import describe, redact

if TYPE_CHECKING:
    from traincore._run.run import Run


class Attempt:
    loop: Loop
    saver: Saver
    run_id: str

    def __init__(self, run: Run, settings: Settings, registry: StateRegistry) -> None:
        self.position = Position()
        self.requests = Requests()
        self.registry = registry
        self.origin: ResumePoint | None = None
        self.outcome: Outcome | None = None
        self.store = Hooks([settings.store]) if settings.store else None
        self._controls = [plugin for plugin in settings.plugins if plugin.is_in("control")]
        self._hooks = Hooks(self._controls)
        self._started: list[Hooks] | None = None
        self._run = run
        self._settings = settings
        self._signals = SignalHandler(settings.grace, self.requests.attend)
        self._ranks = SingleProcess()
        self._outputs: RankZeroOutputs | None = None
        self._held = ExitStack()

    def open(self) -> None:
        """Everything that can be refused is, before anything on disk changes."""
        if self._run.world_size > 1:
            self._ranks = ProcessGroup(self.position, self._signals, self._settings.rank_timeout)
        try:
            self._open(self._ranks)
        except BaseException as error:
            with self._held:
                self._ranks.leave(describe(error))
            raise

    def start_plugins(self) -> None:
        self._started = []
        for plugin in list(self._controls):
            self._start(plugin)

    def add_control(self, plugin: Plugin) -> None:
        self._controls.append(plugin)
        self._hooks.add(plugin)
        self._start(plugin)

    def alert(self, text: str) -> None:
        if self._outputs is None:
            self._ranks.post("alert", redact(text))
        else:
            self._outputs.dispatcher.announce(
                Alert(text=redact(text), **self._here()), at_once=True
            )

    def close(self, error: BaseException | None) -> None:
        signals, ending = self._signals, Shutdown(error, self._signals)
        outcome = partial(self._outcome, ending)
        with self._held, signals.shielded():
            is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
            if is_clean:
                ending.attempt(self.loop.finish)
            elif self.origin is not None and not self.position.steps_begun:
                ending.explain_empty_pass()
            self.loop.release()
            is_together = is_clean or self.loop.boundaries.is_leaving_together
            if not is_together:
                self._leave_ranks(ending)  # first, for the others may wait in a collective
            if not signals.hurried and (is_together or self._outputs):
                ending.attempt(self.saver.finish)
            for hooks in self._started or ():
                ending.attempt(partial(hooks.on_run_end, run=self._run, outcome=outcome()))
            if is_together:
                if ending.error is None:
                    ending.attempt(partial(self._ranks.exchange, END, None))
                self._leave_ranks(ending)
            if self._outputs is not None:
                timeout = 0 if signals.hurried else self._settings.close_timeout
                self._outputs.close(ending, outcome, timeout)
            self.outcome = outcome()
            if self._outputs is not None:
                ending.attempt(self._outputs.raise_errors)
        if (replacement := ending.to_raise()) is not None:
            raise replacement

    def _open(self, ranks: SingleProcess) -> None:
        settings, position = self._settings, self.position
        if ranks.rank == 0:
            self._outputs = RankZeroOutputs(settings, self.store, self._held)
        outputs = self._outputs
        earlier = outputs.earlier if outputs else None
        self.origin = restore(settings, self.store, self.registry, ranks, earlier)
        if self.origin is not None:
            position.step, position.epoch = self.origin.snapshot.step, self.origin.snapshot.epoch
        if self.store is not None:
            trial = snapshots.trial_snapshot(self.registry, position, settings.hparams)
            snapshots.check_shards(trial, settings, ranks)
            self.store.check_snapshot(snapshot=trial)
        ranks.exchange("the start of the run", None)
        self._signals.install()
        self._held.callback(self._signals.uninstall)
        if outputs is not None:
            outputs.open(self.origin, ranks.size, ProgressWatch(position), self.requests.attend)
            ranks.connect(outputs.dispatcher.write, outputs.dispatcher.announce)
            ranks.listen("alert", lambda rank, text: self.alert(f"rank {rank}: {text}"))
        self._assemble_loop(ranks)
        self.run_id = ranks.lead(
            "the start of the run", lambda: outputs.register.run_id if outputs else ""
        )

    def _assemble_loop(self, ranks: SingleProcess) -> None:
        run, origin, requests, registry = self._run, self.origin, self.requests, self.registry
        hooks, position, signals = self._hooks, self.position, self._signals
        self.saver = Saver(
            self.store,
            self._settings.folder,
            ranks,
            newest=origin.checkpoint if origin else None,
            take_snapshot=self._take_snapshot,
            on_commit=self._announce_commit,
            on_done=requests.attend,
            on_collected=lambda saved: hooks.on_checkpoint_saved(run=run, checkpoint=saved),
        )
        recorder = Recorder(position, ranks)
        fast_forward = (
            FastForward(origin.snapshot, registry, recorder, requests) if origin else None
        )
        loaders = LoaderResumer(
            registry,
            signals,
            fast_forward.saved["loaders"] if fast_forward else None,
            is_saved=bool(self.store),
        )
        if origin is not None:
            loaders.note_ranks(snapshots.saved_ranks(origin.snapshot), ranks.size)
        boundaries = Boundaries(
            run, hooks, position, requests, signals, self.saver, ranks, self._raise_errors
        )
        counter = PassCounter(position, registry, fast_forward, boundaries.stop_if_asked)
        self.loop = Loop(
            run, hooks, position, requests, recorder, registry, loaders, boundaries, counter, ranks
        )

    def _start(self, plugin: Plugin) -> None:
        if self._started is not None:
            hooks = Hooks([plugin])
            hooks.on_run_start(run=self._run)
            self._started.append(hooks)

    def _take_snapshot(self, ends_epoch: bool) -> Snapshot:
        snapshot = snapshots.take_snapshot(self.loop, self._ranks, ends_epoch=ends_epoch)
        if (outputs := self._outputs) is None:
            return snapshot
        history = {
            "attempt": outputs.register.attempt,
            "last_record": outputs.dispatcher.last_number,
        }
        internal = {**snapshot.internal, **history}
        return replace(
            snapshot, internal=internal, wait_for_history=outputs.dispatcher.sync().result
        )

    def _announce_commit(self, checkpoint: Checkpoint) -> None:
        assert self._outputs is not None
        event = CheckpointSaved(checkpoint=checkpoint, **self._here())
        self._outputs.dispatcher.announce(event, at_once=True)

    def _raise_errors(self) -> None:
        self._ranks.raise_error()
        if self._outputs is not None:
            self._outputs.raise_errors()

    def _leave_ranks(self, ending: Shutdown) -> None:
        if cause := self._ranks.ending():
            ending.explain(cause)
        with suppress(RuntimeError):
            self._ranks.leave(None if ending.error is None else describe(ending.error))

    def _outcome(self, ending: Shutdown) -> Outcome:
        return ending.outcome(self.position, self.requests.stop, self.saver)

    def _here(self) -> dict[str, Any]:
        return {"step": self.position.step, "epoch": self.position.epoch, "time": time.time()}
