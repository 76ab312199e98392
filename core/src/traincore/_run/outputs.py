"""What only rank 0 writes in the run's folder: the lock, `run.json`, the journal and the sinks."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from traincore._checkpointing.resume_point import ResumePoint
from traincore._folder.post_mortem.writer import PostMortem
from traincore._folder.provenance import ask_git, provenance
from traincore._folder.run_file import RUN_FILE, RunInfo, lock_run, read_run_file
from traincore._history import reports
from traincore._history.sink_info import SinkInfo
from traincore._history.writer import JournalWriter
from traincore._loop.outside_requests import OutsideRequests
from traincore._loop.requests import Requests
from traincore._plugins.manager import PluginManager
from traincore._resume_check.verifier import Verdict, Verifier
from traincore._run.evaluations import EarlierEvaluations
from traincore._run.run_file_writer import RunFileWriter
from traincore._run.settings import Settings
from traincore._run.shutdown import Shutdown
from traincore._sinks.dispatcher import RecordDispatcher
from traincore._sinks.group import SINKS_FOLDER, SinkGroup
from traincore._types.errors import ConfigError, HistoryError
from traincore._types.events import Event, Outcome, ResumeChecked
from traincore._types.pace import PaceWatch
from traincore._types.position import Position


class RankZeroOutputs:
    """Opens and closes the folder's writers in order, with the store between them."""

    run_file: RunFileWriter
    dispatcher: RecordDispatcher
    verifier: Verifier
    outside: OutsideRequests

    def __init__(
        self, settings: Settings, plugins: PluginManager, position: Position, held: ExitStack
    ) -> None:
        """Lock the folder if it holds a run, and change nothing. `held` gets the lock."""
        self.resume_check: str | None = None
        self.evaluations: EarlierEvaluations | None = None
        self.post_mortem = PostMortem(position, held)
        self._settings = settings
        self._plugins = plugins
        self._store = plugins.store_hooks if plugins.store else None
        self._position = position
        self._pace = PaceWatch(position)
        self._held = held
        self._entered_at = time.monotonic()
        self._git = ask_git()
        if self._store is not None:
            self._store.prepare_folder(folder=settings.folder)
        if (settings.folder / RUN_FILE).exists():
            held.enter_context(lock_run(settings.folder))
        self.earlier: RunInfo | None = read_run_file(settings.folder)

    def open(
        self,
        resumed: ResumePoint | None,
        hparams_in_force: Mapping[str, Any],
        world_size: int,
        requests: Requests,
    ) -> None:
        """Start to write. `requests` is marked due, on any thread, when `raise_errors` has news."""
        on_error = requests.mark_due
        settings, folder, plugins = self._settings, self._settings.folder, self._plugins
        if resumed is not None and resumed.is_own:
            attempts = self.earlier.attempts if self.earlier else []
            self.evaluations = EarlierEvaluations(folder, resumed, attempts)
        inherits = self.evaluations.inherits if self.evaluations else []
        is_restart = settings.resume == "restart" and self._has_checkpoints_to_set_aside()
        if self.earlier is None:
            self._claim_new_folder()
        self.run_file = RunFileWriter(folder, self.earlier, resumed, self._pace)
        self.outside = OutsideRequests(
            folder, self.run_file.attempt, requests, can_save=self._store is not None
        )
        self._held.callback(self.outside.close)
        self.run_file.start(
            settings.hparams,
            plugins.store.name if plugins.store else None,
            plugins=[plugin.name for plugin in plugins.named],
            world_size=world_size,
            restore_seconds=round(time.monotonic() - self._entered_at, 3) if resumed else 0.0,
            **({"restarted": True} if settings.resume == "restart" else {}),
            **provenance(git := self._git.result()),
        )
        self.post_mortem.open(folder, self.run_file.attempt, git)
        if self._store is not None:
            if is_restart:
                self._store.set_aside_checkpoints(folder=folder)
            self._store.open_store(folder=folder, damaged=resumed.damaged if resumed else ())
        try:
            kept_step = resumed.snapshot.step if resumed and resumed.is_own else -1
            reports.carry_over(folder, inherits, kept_step)
            journal = JournalWriter(folder, self.run_file.attempt, inherits)
        except BaseException:
            if self._store is not None:
                self._store.close_store(outcome=Outcome("failed"), timeout=0)
            raise
        info = SinkInfo(
            run_id=self.run_file.run_id,
            run_folder=folder,
            folder=folder / SINKS_FOLDER,
            hparams=hparams_in_force,
            attempt=self.run_file.attempt,
            resumed_from=resumed.checkpoint if resumed else None,
            max_steps=settings.max_steps,
            cut=inherits[-1].last if inherits else 0,
        )
        self._sinks = SinkGroup(plugins, info, on_error)
        self.dispatcher = RecordDispatcher(
            journal,
            self._sinks,
            last_number=info.cut,
            progress=self._pace.look,
            on_tick=self._on_tick,
            on_error=on_error,
        )
        self.outside.start(self.dispatcher)
        self.verifier = Verifier(folder, self.run_file.attempt, self._report_verdict)

    def send_event(self, kind: Callable[..., Event], **fields: Any) -> None:
        """Tell every sink at once, from any thread."""
        step, epoch = self._position.step, self._position.epoch
        event = kind(step=step, epoch=epoch, time=time.time(), **fields)
        self.dispatcher.send_event(event, at_once=True)

    def raise_errors(self) -> None:
        self.dispatcher.raise_error()
        if self._settings.strict:
            self._sinks.raise_errors()

    def close(
        self, shutdown: Shutdown, outcome: Callable[[], Outcome], timeout: float, **ending: Any
    ) -> None:
        """`outcome` is called anew at each stage, since a stage that fails changes it."""
        shutdown.call(self.verifier.close)
        if not self._position.steps_begun:
            shutdown.call(self._keep_earlier_evaluations)
        shutdown.call(self.outside.finish)
        shutdown.call(partial(self.dispatcher.close, has_failed=shutdown.error is not None))
        shutdown.call(self._finish_journal)
        shutdown.call(lambda: self.post_mortem.write_traceback(0, outcome().traceback))
        shutdown.call(lambda: self.run_file.end(outcome(), **ending))
        self._sinks.begin_closing(outcome(), timeout)
        if self._store is not None:
            shutdown.call(partial(self._store.close_store, outcome=outcome(), timeout=timeout))
        shutdown.call(self._sinks.wait)

    def _on_tick(self) -> None:
        self.run_file.heartbeat()
        self.post_mortem.flush()
        self.outside.poll()

    def _finish_journal(self) -> None:
        self.dispatcher.raise_error()
        reports.write_waiting(self._settings.folder)  # which clears those that the journal has

    def _report_verdict(self, verdict: Verdict) -> None:
        if verdict.result != (self.resume_check or "unchecked") or verdict.has_rounding:
            rounding = {"resume_rounding": True} if verdict.has_rounding else {}
            with suppress(HistoryError):  # the attempt's end writes it again, or fails
                self.run_file.update({"resume_check": verdict.result, **rounding})
        self.resume_check = verdict.result
        if verdict.is_final:
            facts = {"steps": verdict.steps, "has_rounding": verdict.has_rounding}
            self.send_event(ResumeChecked, result=verdict.result, **facts)

    def _keep_earlier_evaluations(self) -> None:
        if self.evaluations is not None:
            self.dispatcher.sync()
            for draft in self.evaluations.not_repeated_by(self.run_file.attempt):
                self.dispatcher.write(draft)

    def _has_checkpoints_to_set_aside(self) -> bool:
        """Raises `ConfigError` if a restart would leave checkpoints for a later start to resume."""
        store, folder = self._plugins.store, self._settings.folder
        if store is None:
            if self.earlier is not None and self.earlier.store is not None:
                raise ConfigError(
                    f'resume="restart" needs the store {self.earlier.store!r}, to move the '
                    f"checkpoints in {folder} aside. Turn it on, or choose another folder."
                )
            return False
        if "set_aside_checkpoints" in store.hooks:
            return True
        if self._plugins.store_hooks.list_checkpoints(folder=folder):
            raise ConfigError(
                f'The store {store.name!r} cannot move checkpoints aside, as resume="restart" '
                f"needs. Move them out of {folder} yourself, or choose another folder."
            )
        return False

    def _claim_new_folder(self) -> None:
        folder = self._settings.folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"Cannot make the folder {folder}: {error}. Choose another."
            ) from error
        self._held.enter_context(lock_run(folder))
        if (folder / RUN_FILE).exists():
            raise ConfigError(f"Another process has just used {folder}. Start again.")
