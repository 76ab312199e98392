"""The thread that takes records from training to the journal and the sinks.

It numbers the drafts, waits for values that are still on a device, appends to the journal, and
only then hands the records to the sinks, so that a sink can always read back what it missed.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import islice, repeat, starmap
from types import MappingProxyType
from typing import Any

from traincore._history.writer import JournalWriter
from traincore._sinks.group import SinkGroup
from traincore._types.events import Event, PassEnded
from traincore._types.records import Media, Record
from traincore._values.draft import Draft
from traincore._values.means import means_of_entries
from traincore._values.numbers import resolve_all

TICK = 0.9  # seconds
_FRAME_RECORDS = 1024
_WAKE_AT_MEDIA_BYTES = 16 << 20
_DRAFT_FIELDS = 6
_NO_DRAFT = (None,) * (_DRAFT_FIELDS - 1)
_MAX_BACKLOG = 100_000 * _DRAFT_FIELDS


class RecordDispatcher:
    """Turns drafts into numbered records. The training thread only appends to its queue."""

    def __init__(
        self,
        journal: JournalWriter,
        sinks: SinkGroup,
        *,
        last_number: int,
        progress: Callable[[], Event | None],
        on_error: Callable[[], None],
    ) -> None:
        self.last_number = last_number
        """The number of the last record handed over, which may not be written yet."""
        self._written = last_number
        self._journal = journal
        self._sinks = sinks
        self._progress = progress
        self._on_error = on_error
        self._error: Exception | None = None
        self._queue: deque[Any] = deque()  # six fields for each draft, event or future
        self._media_bytes = 0
        self._wakeup = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="traincore-history", daemon=True)
        self._thread.start()

    def write(self, draft: Draft) -> None:
        """Queue a record, from the one thread that makes them."""
        step, epoch, time, phase, entries, media = draft
        # The queue holds fields and not tuples, because the garbage collector's walks over waiting
        # tuples cost a fifth of logging. A step's only entry needs no weight.
        logged = entries[0][0] if len(entries) == 1 else entries
        self._queue.extend((step, epoch, time, phase, logged, media))
        self.last_number += 1
        if media:
            self._media_bytes += sum(value.nbytes for value in media.values())
            if self._media_bytes > _WAKE_AT_MEDIA_BYTES:  # move them to the sinks' bounded queues
                self._media_bytes = 0
                self._wakeup.set()
        if len(self._queue) > _MAX_BACKLOG:  # the disk has stalled: wait, as no record may be lost
            self.sync().result()

    def send_event(self, event: Event, *, at_once: bool = False) -> None:
        """Queue an event for the sinks, from any thread."""
        self._queue.extend((event, *_NO_DRAFT))
        if at_once:
            self._wakeup.set()

    def sync(self) -> Future[None]:
        """A future that is done when all that was handed over so far is on disk."""
        done: Future[None] = Future()
        self._queue.extend((done, *_NO_DRAFT))
        self._wakeup.set()
        return done

    def raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        self.sync()
        self._closing = True
        self._wakeup.set()
        self._thread.join()
        self._journal.close()

    def _run(self) -> None:
        while True:
            is_urgent = self._wakeup.wait(TICK)
            self._wakeup.clear()
            was_closing = self._closing
            self._drain()
            if is_urgent:
                self._sinks.wake()
            else:
                self._sinks.tick()
            if was_closing:
                return

    def _drain(self) -> None:
        progress, waiting = self._progress(), len(self._queue) // _DRAFT_FIELDS
        fields = starmap(self._queue.popleft, repeat(()))
        drafts: list[Any] = []
        for item in islice(zip(*[fields] * _DRAFT_FIELDS, strict=True), waiting):
            if type(head := item[0]) is int:
                drafts.append(item)
                if len(drafts) < _FRAME_RECORDS:
                    continue
            self._guarded(self._record, drafts)
            drafts = []
            if isinstance(head, Event):
                self._sinks.put_event(head)
                if isinstance(head, PassEnded):
                    progress = None  # it may describe the pass that has ended
            elif isinstance(head, Future):
                self._sync_for(head)
            else:
                self._sinks.wake()  # a backlog must not pile up in their queues
        self._guarded(self._record, drafts)
        if progress is not None:
            self._sinks.put_event(progress)

    def _record(self, drafts: list[Any]) -> None:
        records = []
        media: dict[int, dict[str, Media]] = {}
        for number, (step, epoch, time, phase, logged, by_name) in enumerate(
            drafts, self._written + 1
        ):
            values = resolve_all(logged) if type(logged) is dict else means_of_entries(logged)
            records.append(Record(number, step, epoch, time, phase, MappingProxyType(values)))
            if by_name:  # if a name has both a number and media, the media become NAME/media
                media[number] = {f"{k}/media" if k in values else k: v for k, v in by_name.items()}
        if records:
            self._written += len(records)
            self._journal.append(records)
            self._sinks.put_records(records, media)

    def _sync_for(self, done: Future[None]) -> None:
        self._guarded(self._journal.sync)
        if self._error is None:
            done.set_result(None)
        else:
            done.set_exception(self._error)

    def _guarded(self, work: Callable[..., None], *arguments: object) -> None:
        """After a failure only events get through, and the run fails at its next boundary."""
        if self._error is None:
            try:
                work(*arguments)
            except Exception as error:
                self._error = error
                self._on_error()
