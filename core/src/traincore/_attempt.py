"""One start of a run: putting its parts together, and taking them apart again."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from traincore._checkpoints import Checkpoint, Snapshot
from traincore._data.feeder import Feeder
from traincore._ending import Ending
from traincore._errors import ConfigError
from traincore._events import Alert, CheckpointSaved, Outcome
from traincore._folder import RUN_FILE, RunInfo, lock_run, read_run_file
from traincore._history.lineage import Span
from traincore._history.scribe import Scribe
from traincore._history.writer import Journal
from traincore._hparams import hparam_changes
from traincore._loop.approach import Approach
from traincore._loop.boundaries import Boundaries
from traincore._loop.loop import Loop
from traincore._loop.position import Position, ProgressWatch
from traincore._loop.recorder import Recorder
from traincore._loop.requests import Requests
from traincore._messages import redact, warn
from traincore._origin import INTERNAL_VERSION, Origin, Resume, choose_origin
from traincore._plugins.hooks import Hooks
from traincore._plugins.plugin import Plugin
from traincore._register import Register
from traincore._saver import Saver
from traincore._signals import Signals
from traincore._sinks import fanout
from traincore._sinks.info import SinkInfo
from traincore._state.keeper import Keeper

if TYPE_CHECKING:
    from traincore._run import Run


@dataclass(frozen=True, kw_only=True)
class Settings:
    folder: Path
    hparams: dict[str, Any]
    plugins: list[Plugin]
    resume: Resume
    max_steps: int | None
    grace: float
    close_timeout: float
    strict: bool


class Attempt:
    loop: Loop
    register: Register
    saver: Saver

    def __init__(self, run: Run, settings: Settings, keeper: Keeper) -> None:
        self.position = Position()
        self.requests = Requests()
        self.keeper = keeper
        self.origin: Origin | None = None
        self.outcome: Outcome | None = None
        self.controls = [plugin for plugin in settings.plugins if plugin.is_in("control")]
        self.hooks = Hooks(self.controls)
        self._store_plugin = next((p for p in settings.plugins if p.is_in("store")), None)
        self.store = Hooks([self._store_plugin]) if self._store_plugin else None
        self._run = run
        self._settings = settings
        self._signals = Signals(settings.grace, self.requests.attend)
        self._started: list[Plugin] = []
        self._held = ExitStack()

    def open(self) -> None:
        """Everything that can be refused is, before anything on disk changes."""
        settings, folder = self._settings, self._settings.folder
        if self.store is not None:
            self.store.prepare_folder(folder=folder)
        with ExitStack() as held:
            if was_a_run := (folder / RUN_FILE).exists():
                held.enter_context(lock_run(folder))
            earlier = read_run_file(folder)
            self._restore(earlier)
            inherits = self.origin.history(folder) if self.origin else []
            if not was_a_run:
                _make_folder(folder)
                held.enter_context(lock_run(folder))
                if (folder / RUN_FILE).exists():
                    raise ConfigError(f"Another process has just used {folder}. Start again.")
            self._signals.install()
            held.callback(self._signals.uninstall)
            self.register = Register(folder, earlier, self.origin)
            store_name = self._store_plugin.name if self._store_plugin else None
            self.register.start(settings.hparams, [p.name for p in settings.plugins], store_name)
            if self.store is not None:
                self.store.open_store(
                    folder=folder, damaged=self.origin.damaged if self.origin else ()
                )
            self._start_recording(inherits)
            self._assemble_loop()
            self._held = held.pop_all()

    def start_plugins(self) -> None:
        for plugin in self.controls:  # which may grow meanwhile
            Hooks([plugin]).on_run_start(run=self._run)
            self._started.append(plugin)

    def add_control(self, plugin: Plugin) -> None:
        has_started = hasattr(self, "loop") and len(self._started) == len(self.controls)
        self.controls.append(plugin)
        self.hooks.add(plugin)
        if has_started:
            Hooks([plugin]).on_run_start(run=self._run)
            self._started.append(plugin)

    def alert(self, text: str) -> None:
        self._scribe.announce(Alert(text=redact(text), **self._here()), at_once=True)

    def close(self, error: BaseException | None) -> None:
        signals, ending = self._signals, Ending(error, self._signals)
        with self._held, signals.shielded():
            if error is None:
                ending.attempt(self.loop.finish)
            self.loop.release()
            if not signals.hurried:
                ending.attempt(self.saver.finish)
            for plugin in self._started:
                hook = Hooks([plugin]).on_run_end
                ending.attempt(partial(hook, run=self._run, outcome=self._outcome(ending)))
            ending.attempt(self._scribe.close)
            ending.attempt(self._scribe.raise_error)
            ending.attempt(lambda: self.register.end(self._outcome(ending)))
            self.outcome = self._outcome(ending)
            timeout = 0 if signals.hurried else self._settings.close_timeout
            self._sinks.begin_closing(self.outcome, timeout)
            if self.store is not None:
                ending.attempt(
                    partial(self.store.close_store, outcome=self.outcome, timeout=timeout)
                )
            ending.attempt(self._sinks.wait)
            if self._settings.strict:
                ending.attempt(self._sinks.raise_errors)
        if (replacement := ending.to_raise()) is not None:
            raise replacement

    def _restore(self, earlier: RunInfo | None) -> None:
        settings = self._settings
        self.origin = choose_origin(settings.folder, settings.resume, self.store, earlier)
        if self.origin is not None:
            snapshot = self.origin.snapshot
            self.keeper.restore(
                snapshot.state, snapshot.internal["kept"], self.origin.checkpoint.path
            )
            self.position.step, self.position.epoch = snapshot.step, snapshot.epoch
            # From here on only the position is needed, and the files' memory can go.
            self.origin = replace(self.origin, snapshot=replace(snapshot, state={}))
            if changes := hparam_changes(snapshot.hparams, settings.hparams):
                warn("hparams differ from the checkpoint's:\n  " + "\n  ".join(changes))
        elif earlier is not None:
            warn(
                f"no checkpoint to resume from in {settings.folder}, so the run starts again from "
                "step 1. The earlier records stay in its history folder."
            )
        if self.store is not None:
            state, kept = self.keeper.capture()
            self.store.check_snapshot(snapshot=self._snapshot("", state, {"kept": kept}, {}))

    def _start_recording(self, inherits: list[Span]) -> None:
        settings, origin, attend = self._settings, self.origin, self.requests.attend
        cut = inherits[-1].last if inherits else 0
        journal = Journal(settings.folder, self.register.attempt, inherits)
        info = SinkInfo(
            run_id=self.register.run_id,
            run_folder=settings.folder,
            folder=settings.folder / fanout.FOLDER,
            hparams=settings.hparams,
            attempt=self.register.attempt,
            resumed_from=origin.checkpoint if origin else None,
            max_steps=settings.max_steps,
            cut=cut,
        )
        self._sinks = fanout.Fanout(settings.plugins, info, on_error=attend)
        progress = ProgressWatch(self.position)
        self._scribe = Scribe(
            journal, self._sinks, last_number=cut, progress=progress, on_error=attend
        )

    def _assemble_loop(self) -> None:
        run, origin, requests, keeper = self._run, self.origin, self.requests, self.keeper
        self.saver = Saver(
            self.store,
            self._settings.folder,
            newest=origin.checkpoint if origin else None,
            take_snapshot=self._take_snapshot,
            on_done=self._on_commit_done,
            on_collected=lambda saved: self.hooks.on_checkpoint_saved(run=run, checkpoint=saved),
        )
        recorder = Recorder(self.position, self._scribe.write)
        loaders = origin.snapshot.internal["loop"]["loaders"] if origin else None
        self.loop = Loop(
            run=run,
            hooks=self.hooks,
            position=self.position,
            requests=requests,
            recorder=recorder,
            keeper=keeper,
            feeder=Feeder(keeper, self._signals, loaders, is_saved=self.store is not None),
            boundaries=Boundaries(
                run,
                self.hooks,
                self.position,
                requests,
                self._signals,
                self.saver,
                self._raise_errors,
            ),
            announce=self._scribe.announce,
            approach=Approach(origin.snapshot, keeper, recorder, requests) if origin else None,
        )

    def _take_snapshot(self, ends_epoch: bool) -> Snapshot:
        self.loop.recorder.reset_metric_objects()
        loop = self.loop.state_dict(ends_epoch=ends_epoch)
        state, kept = self.keeper.capture()
        internal = {
            "version": INTERNAL_VERSION,
            "attempt": self.register.attempt,
            "last_record": self._scribe.last_number,
            "loop": loop,
            "kept": kept,
        }
        metrics = dict(self.loop.recorder.metrics)
        snapshot = self._snapshot(self.register.run_id, state, internal, metrics)
        return replace(snapshot, ends_epoch=ends_epoch, wait_for_history=self._scribe.sync().result)

    def _snapshot(
        self,
        run_id: str,
        state: dict[str, Any],
        internal: dict[str, Any],
        metrics: dict[str, float],
    ) -> Snapshot:
        return Snapshot(
            run_id=run_id,
            step=self.position.step,
            epoch=self.position.epoch,
            ends_epoch=False,
            metrics=metrics,
            hparams=self._settings.hparams,
            state=state,
            internal=internal,
        )

    def _on_commit_done(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint is not None:
            self._scribe.announce(
                CheckpointSaved(checkpoint=checkpoint, **self._here()), at_once=True
            )
        self.requests.attend()

    def _raise_errors(self) -> None:
        self._scribe.raise_error()
        if self._settings.strict:
            self._sinks.raise_errors()

    def _outcome(self, ending: Ending) -> Outcome:
        return ending.outcome(self.position, self.requests.stop, self.saver.newest)

    def _here(self) -> dict[str, Any]:
        return {"step": self.position.step, "epoch": self.position.epoch, "time": time.time()}


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot make the folder {folder}: {error}. Choose another.") from error
