"""On rank 0: acting on what other processes leave in the run's inbox.

The history thread lists the inbox as it wakes. A step pays nothing, because only a message makes
the next boundary do any work.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from traincore._folder.inbox import REPORT, SAVE, STOP, Inbox, training_threads
from traincore._history import reports
from traincore._history.reports import Report
from traincore._loop.requests import OUTSIDE_STOP, Requests
from traincore._sinks.dispatcher import RecordDispatcher
from traincore._types.checkpoints import Checkpoint
from traincore._types.errors import HistoryError
from traincore._utils.messages import describe
from traincore._values.draft import Draft


class OutsideRequests:
    """Takes `traincore save`, `stop` and `report` from the inbox to the next boundary."""

    def __init__(self, folder: Path, attempt: int, requests: Requests, *, can_save: bool) -> None:
        self._folder = folder
        self._attempt = attempt
        self._requests = requests
        self._can_save = can_save
        self._inbox = Inbox(folder)
        self._dispatcher: RecordDispatcher | None = None
        self._lock = threading.Lock()
        self._seen: set[Path] = set()
        self._arrived: deque[Path] = deque()
        self._reports: deque[tuple[Path, Report]] = deque()
        self._saves: list[Path] = []  # the requests that the next save answers
        self._written: list[Path] = []  # the reports that no checkpoint holds yet
        self._inbox.open(attempt)
        training_threads[folder.resolve()] = threading.get_ident()

    def start(self, dispatcher: RecordDispatcher) -> None:
        """Write the reports that are waiting. Call it before any other record is made."""
        self._dispatcher = dispatcher
        self.poll()
        self._write_reports(dispatcher.write)

    def poll(self) -> None:
        """Look for new messages, from any thread. A failure only delays them."""
        if self._dispatcher is None:
            return
        last_record = self._dispatcher.last_number
        with self._lock, suppress(OSError, HistoryError):
            messages = self._inbox.messages()
            self._seen.intersection_update(messages)
            for message in (each for each in messages if each not in self._seen):
                if message.suffix == REPORT:
                    if (report := reports.read(message)) is None:
                        continue
                    reports.enter(self._folder, self._attempt, report, after=last_record)
                    self._reports.append((message, report))
                elif message.suffix in (SAVE, STOP) and self._inbox.is_for(message, self._attempt):
                    self._arrived.append(message)
                self._seen.add(message)
        if self._arrived or self._reports:
            self._requests.mark_due()

    def apply(self, write: Callable[[Draft], None]) -> None:
        """At a boundary: make the requests as a plugin would, and write the reports."""
        self._write_reports(write)
        for _ in range(len(self._arrived)):
            message = self._arrived.popleft()
            if not message.exists():  # its sender has given up
                continue
            if message.suffix == STOP:
                self._requests.stop = self._requests.stop or OUTSIDE_STOP
            elif self._can_save:
                self._saves.append(message)
            else:
                self._inbox.answer(message, {"error": "it has no plugin that stores checkpoints"})
        # A boundary may refuse to save, so the request is made until one does.
        if self._saves:
            self._requests.checkpoint = self._requests.due = True

    def note_save(self, commit: Future[Checkpoint]) -> None:
        """A save has begun. It holds all that was applied so far."""
        if self._saves or self._written:
            commit.add_done_callback(partial(self._on_commit, self._saves, self._written))
            self._saves, self._written = [], []

    def finish(self) -> None:
        """Close, and write the last reports. Call it after every other record was made."""
        assert self._dispatcher is not None
        self.close()
        self.poll()
        self._write_reports(self._dispatcher.write)

    def close(self) -> None:
        """From here on, a sender knows that this attempt may not see its message."""
        training_threads.pop(self._folder.resolve(), None)
        self._inbox.close()

    def _write_reports(self, write: Callable[[Draft], None]) -> None:
        while self._reports:
            message, report = self._reports.popleft()
            write((report.step, report.epoch, report.time, report.name, [(report.values, 1)], None))
            self._written.append(message)

    def _on_commit(self, asked: list[Path], written: list[Path], done: Future[Checkpoint]) -> None:
        answer: dict[str, object]
        if error := done.exception():
            answer = {"error": describe(error)}
        else:
            checkpoint = done.result()
            path = checkpoint.path
            with suppress(ValueError):  # another machine may have the folder under another path
                path = path.relative_to(self._folder)
            answer = vars(checkpoint) | {"path": str(path), "metrics": dict(checkpoint.metrics)}
            self._inbox.remove(*written)  # a commit has synced the journal
        for request in asked:
            self._inbox.answer(request, answer)
