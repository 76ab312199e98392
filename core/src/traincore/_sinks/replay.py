"""Sending a run's history to one sink, from outside the run.

To the sink this is the run's latest attempt, opened once more with every record kept, and closed
at once. It has the same worker, folder and cursor as in the run, so what either delivers the other
does not repeat.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from traincore._folder.rewinds import gone_back_since
from traincore._folder.run_file import RunInfo, lock_run, read_run
from traincore._history.bisection import last_number
from traincore._history.lineage import ENDLESS, FOLDER, Span, latest_attempt, lineage
from traincore._history.reader import JournalReader
from traincore._history.sink_info import SinkInfo
from traincore._plugins.manager import PluginManager
from traincore._plugins.plugin import Plugin
from traincore._sinks.group import SINKS_FOLDER
from traincore._sinks.worker import SinkWorker
from traincore._types.errors import ConfigError, HistoryError, SinkError
from traincore._types.events import Outcome
from traincore._types.records import Record
from traincore._utils.messages import describe, warn

_WATCH_INTERVAL = 0.05

T = TypeVar("T")


class ReplayResult(NamedTuple):
    """What a replay did."""

    records: int
    sent: int
    """How many of the records were sent. The sink had the others, or read them itself."""
    step: int
    status: str


def replay(
    folder: Path, manager: PluginManager, plugin: Plugin, *, from_start: bool, timeout: float
) -> ReplayResult:
    """Raises `SinkError` unless the sink took all of the history and closed."""
    with _exclusive_access(folder, plugin) as run:
        spans = lineage(folder, latest_attempt(folder))
        last, count = _last_record_and_count(folder, spans)
        info = _info(folder, run, plugin, last.number)
        worker = _ReplayWorker(manager, plugin, info, spans, from_start=from_start)
        # The sink would delete the records that the history lacks, and may hold the only copy.
        if (taken := worker.taken_before()) and (taken > last.number or count < last.number):
            raise HistoryError(
                f"The history of {folder} has lost records that {plugin.name!r} may still hold. "
                f"Restore {folder / FOLDER}, or pass --all to send what is left."
            )
        _run_worker(
            worker, _outcome(run, last), timeout, lambda: _has_taken_over(folder, run, plugin)
        )
    return ReplayResult(last.number, last.number - worker.began_at, last.step, run.status)


def catch_up(
    folder: Path, run: RunInfo, manager: PluginManager, plugin: Plugin, *, timeout: float
) -> None:
    """Like `replay`, for a caller that holds the folder's lock. It reads only the history's end."""
    spans = lineage(folder, latest_attempt(folder))
    number = last_number(folder, spans)
    last = next(JournalReader(folder, spans).read(max(number - 1, 0), number), None)
    info = _info(folder, run, plugin, number)
    worker = _ReplayWorker(manager, plugin, info, spans, from_start=False)
    if worker.taken_before() > number:
        raise HistoryError(f"the history has lost records that {plugin.name!r} may still hold.")
    _run_worker(worker, _outcome(run, last), timeout, lambda: False)


def _info(folder: Path, run: RunInfo, plugin: Plugin, cut: int) -> SinkInfo:
    return SinkInfo(
        run_id=run.id,
        run_folder=folder,
        folder=folder / SINKS_FOLDER / plugin.folder_name,
        hparams=run.hparams,
        attempt=latest_attempt(folder),
        cut=cut,
        replaying=True,
    )


class _ReplayWorker(SinkWorker):
    """A worker that knows whether it finished."""

    def __init__(
        self,
        manager: PluginManager,
        plugin: Plugin,
        info: SinkInfo,
        spans: list[Span],
        *,
        from_start: bool,
    ) -> None:
        super().__init__(manager, plugin, info, spans, on_error=lambda: None)
        self.began_at = 0
        self._from_start = from_start
        self._is_in_call = True
        self._error: str | None = None  # cleared when a later try succeeds

    def taken_before(self) -> int:
        return self._read_cursor()

    def problem(self) -> str | None:
        """Why it did not finish. Ask once `join` has returned."""
        if self._error is None and (self._is_in_call or not self._time_left()):
            return "it ran out of time (--timeout)"
        return self._error

    def _read_cursor(self) -> int:
        return 0 if self._from_start else super()._read_cursor()

    def _open(self) -> None:
        super()._open()
        self.began_at = self.queue.taken

    def _retry(self, call: Callable[[], T], tries: float = math.inf) -> T | None:
        self._is_in_call = True
        result = super()._retry(call, tries)
        self._is_in_call, self._error = False, None
        self._closing_failures = 0  # only failures in a row count, as a replay may be long
        return result

    def _record_failure(self, error: BaseException) -> None:
        if self._is_in_call and self.first_error is None:
            self.first_error = error
            warn(f"sink {self.name!r} failed: {describe(error)}. Trying again.")
        self._error = self._error or describe(error)


def _run_worker(
    worker: _ReplayWorker, outcome: Outcome, timeout: float, must_stop: Callable[[], bool]
) -> None:
    worker.close(outcome, timeout)
    worker.start()
    waiting = threading.Thread(target=worker.join, daemon=True)
    waiting.start()
    problem = None
    try:
        while waiting.is_alive() and problem is None:
            waiting.join(_WATCH_INTERVAL)
            if must_stop():
                problem = "the run has started again, and now writes to it itself"
        problem = problem or worker.problem()
    finally:
        worker.close(outcome, 0)  # the locks are about to go, so it must make no further call
    if problem:
        raise SinkError(
            f"The replay to {worker.name!r} did not finish: {problem.rstrip('.')}. "
            "Another replay, or a start of the run with this sink on, sends what is missing."
        )


@contextmanager
def _exclusive_access(folder: Path, plugin: Plugin) -> Iterator[RunInfo]:
    """Keep other replays off this sink, and the run too if it uses the sink.

    A run that does not use it is left unlocked, so that a scheduler can start it again.
    """
    run = read_run(folder)
    lock_folder = folder / SINKS_FOLDER / f".{plugin.folder_name}.replay"
    with ExitStack() as held:
        try:
            lock_folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {folder}, where a replay notes what it has sent: {error}. "
                "Replay a copy of the folder."
            ) from error
        _lock(held, lock_folder, f"Another replay of {folder} to {plugin.name!r} is under way.")
        if _uses(run, plugin):
            _lock(held, folder, f"The run in {folder} is writing to {plugin.name!r} itself.")
            run = read_run(folder)  # it reports `running`, as it sees our own lock
            run = replace(run, status="killed") if run.status == "running" else run
        yield run


def _lock(held: ExitStack, folder: Path, if_taken: str) -> None:
    try:
        held.enter_context(lock_run(folder))
    except ConfigError as error:
        if isinstance(error.__cause__, OSError):
            raise
        raise ConfigError(f"{if_taken} Wait for it to end.") from None


def _uses(run: RunInfo, plugin: Plugin) -> bool:
    return any(plugin.name in attempt.get("plugins", ()) for attempt in run.attempts[-1:])


def _has_taken_over(folder: Path, before: RunInfo, plugin: Plugin) -> bool:
    now = read_run(folder)
    return len(now.attempts) != len(before.attempts) and _uses(now, plugin)


def _last_record_and_count(folder: Path, spans: list[Span]) -> tuple[Record, int]:
    """The last record, and how many can be read."""
    last, count = None, 0
    for record in JournalReader(folder, spans).read(0, ENDLESS):
        last, count = record, count + 1
    if last is None:
        raise HistoryError(f"There is nothing to replay: {folder / FOLDER} holds no records.")
    return last, count


def _outcome(run: RunInfo, last: Record | None) -> Outcome:
    """Sinks know four outcomes, so the nearest stands in where the run has recorded none."""
    attempt = run.attempts[-1] if run.attempts else {}
    attempt = gone_back_since(run, attempt.get("number", 0)) or attempt
    status, reason = {
        "running": ("stopped", "the run is still going, and this is its history so far"),
        "killed": ("failed", "its process was killed"),
    }.get(run.status, (run.status, attempt.get("reason")))
    step, epoch = (last.step, last.epoch) if last else (0, 0)
    return Outcome(status, step=max(attempt.get("step") or 0, step), epoch=epoch, reason=reason)
