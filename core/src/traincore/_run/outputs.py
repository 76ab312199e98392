"""All that rank 0 alone keeps in the run's folder: the lock, `run.json`, the journal and sinks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from traincore._checkpointing.resume_point import ResumePoint
from traincore._folder.run_file import RUN_FILE, RunInfo, lock_run, read_run_file
from traincore._history.sink_info import SinkInfo
from traincore._history.writer import JournalWriter
from traincore._plugins.hooks import Hooks
from traincore._run.run_file_writer import RunFileWriter
from traincore._run.settings import Settings
from traincore._run.shutdown import Shutdown
from traincore._sinks.dispatcher import RecordDispatcher
from traincore._sinks.group import SINKS_FOLDER, SinkGroup
from traincore._types.errors import ConfigError
from traincore._types.events import Event, Outcome


class RankZeroOutputs:
    register: RunFileWriter
    dispatcher: RecordDispatcher

    def __init__(self, settings: Settings, store: Hooks | None, held: ExitStack) -> None:
        """Lock the folder if it holds a run, and change nothing. `held` gets the lock."""
        self._settings = settings
        self._store = store or Hooks()
        self._held = held
        self._store.prepare_folder(folder=settings.folder)
        if (settings.folder / RUN_FILE).exists():
            held.enter_context(lock_run(settings.folder))
        self.earlier: RunInfo | None = read_run_file(settings.folder)

    def open(
        self,
        origin: ResumePoint | None,
        world_size: int,
        progress: Callable[[], Event | None],
        on_error: Callable[[], None],
    ) -> None:
        settings, folder = self._settings, self._settings.folder
        inherits = origin.history(folder) if origin else []
        if self.earlier is None:
            self._claim_new_folder()
        self.register = RunFileWriter(folder, self.earlier, origin)
        self.register.start(settings, world_size)
        self._store.open_store(folder=folder, damaged=origin.damaged if origin else ())
        try:
            journal = JournalWriter(folder, self.register.attempt, inherits)
        except BaseException:
            self._store.close_store(outcome=Outcome("failed"), timeout=0)
            raise
        info = SinkInfo(
            run_id=self.register.run_id,
            run_folder=folder,
            folder=folder / SINKS_FOLDER,
            hparams=settings.hparams,
            attempt=self.register.attempt,
            resumed_from=origin.checkpoint if origin else None,
            max_steps=settings.max_steps,
            cut=inherits[-1].last if inherits else 0,
        )
        self._sinks = SinkGroup(settings.plugins, info, on_error)
        self.dispatcher = RecordDispatcher(
            journal, self._sinks, last_number=info.cut, progress=progress, on_error=on_error
        )

    def raise_errors(self) -> None:
        self.dispatcher.raise_error()
        if self._settings.strict:
            self._sinks.raise_errors()

    def close(self, ending: Shutdown, outcome: Callable[[], Outcome], timeout: float) -> None:
        """The outcome is asked for anew at each stage, since a stage that fails changes it."""
        ending.attempt(self.dispatcher.close)
        ending.attempt(self.dispatcher.raise_error)
        ending.attempt(lambda: self.register.end(outcome()))
        self._sinks.begin_closing(outcome(), timeout)
        ending.attempt(partial(self._store.close_store, outcome=outcome(), timeout=timeout))
        ending.attempt(self._sinks.wait)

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
