"""The thread that takes records from training to the journal and the sinks.

It numbers the drafts, waits for values that are still on a device, appends to the journal, and
only then hands the records to the sinks, so that a sink can always read back what it missed.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import chain, compress
from typing import Any

import torch

from traincore._history.writer import JournalWriter
from traincore._sinks.group import SinkGroup
from traincore._types.batches import batch_of_fields
from traincore._types.errors import HistoryError
from traincore._types.events import Alert, Event, PassEnded
from traincore._values.draft import Draft
from traincore._values.means import deferred_in, means_of_entries
from traincore._values.numbers import has_deferred, resolve_all

TICK = 0.9  # seconds
_DEVICE_POLL = 0.002
_WAIT_FOR_DEVICE_AFTER_FAILURE = 5.0
_FRAME_RECORDS = 1024
_WAKE_AT_MEDIA_BYTES = 16 << 20
_DRAFT_FIELDS = 6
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
        on_tick: Callable[[], None],
        on_error: Callable[[], None],
    ) -> None:
        self.last_number = last_number
        """The number of the last record handed over, which may not be written yet."""
        self._taken = last_number
        self._journal = journal
        self._sinks = sinks
        self._progress = progress
        self._on_tick = on_tick
        self._next_tick = time.monotonic() + TICK
        self._on_error = on_error
        self._error: Exception | None = None
        self._queue: list[Any] = []  # six fields for each draft, so a slice gives a column
        # Each event or request to sync, with the number of the record that it follows.
        self._between: deque[tuple[int, Event | Future[None] | None]] = deque()
        self._media_bytes = 0
        self._wakeup = threading.Event()
        self._closing = False
        self._device_deadline = math.inf
        self._thread = threading.Thread(target=self._run, name="traincore-history", daemon=True)
        self._thread.start()

    def write(self, draft: Draft) -> None:
        """Queue a record, from the one thread that makes them."""
        step, epoch, made_at, phase, entries, media = draft
        # The queue holds fields and not tuples, because the garbage collector's walks over waiting
        # tuples cost a fifth of logging. A step's only entry needs no weight.
        logged = entries[0][0] if len(entries) == 1 else entries
        self._queue.extend((step, epoch, made_at, phase, logged, media))
        self.last_number += 1
        if media:
            self._media_bytes += sum(value.nbytes for value in media.values())
            if self._media_bytes > _WAKE_AT_MEDIA_BYTES:  # move them to the sinks' bounded queues
                self._media_bytes = 0
                self._wakeup.set()
        if len(self._queue) > _MAX_BACKLOG:  # the disk has stalled: wait, as no record may be lost
            self.sync()

    def send_event(self, event: Event, *, at_once: bool = False) -> None:
        """Queue an event for the sinks, from any thread."""
        self._between.append((self.last_number, event))
        if at_once:
            self._wakeup.set()

    def sync(self) -> None:
        """Wait until all that was handed over so far is on disk."""
        wait = self.sync_later()
        wait()

    def sync_later(self) -> Callable[[], None]:
        """Queue a sync, and return a function that waits for it. That or `wake` begins it.

        Begun at once, it would take the GIL from the training thread in the middle of a save.
        """
        done: Future[None] = Future()
        self._between.append((self.last_number, done))

        def wait() -> None:
            self.wake()
            done.result()

        return wait

    def wake(self) -> None:
        self._wakeup.set()

    def raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def close(self, *, has_failed: bool) -> None:
        if has_failed:
            self._device_deadline = time.monotonic() + _WAIT_FOR_DEVICE_AFTER_FAILURE
        self.sync_later()
        self._closing = True
        self._wakeup.set()
        self._thread.join()
        self._journal.close()

    def _run(self) -> None:
        while True:
            is_urgent = self._wakeup.wait(self._next_tick - time.monotonic())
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
        # The number is read first, so no event that is queued later belongs before that record.
        progress, last = self._progress(), self.last_number
        self._tick_if_due()
        for _ in range(len(self._between)):
            self._record_until(self._between[0][0])
            _, item = self._between.popleft()
            if isinstance(item, Future):
                self._sync_for(item)
            elif item is not None:
                self._sinks.put_event(item)
            if isinstance(item, PassEnded):
                progress = None  # it may describe the pass that has ended
        self._record_until(last)
        if progress is not None:
            self._sinks.put_event(progress)

    def _tick_if_due(self) -> bool:
        """A save wakes this thread too, and a tick's work would then compete with its copy."""
        if is_due := (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + TICK
            self._on_tick()
        return is_due

    def _record_until(self, last: int) -> None:
        while (count := min(last - self._taken, _FRAME_RECORDS)) > 0:
            fields = self._queue[: count * _DRAFT_FIELDS]
            del self._queue[: len(fields)]
            self._guarded(self._record, range(self._taken + 1, self._taken + 1 + count), fields)
            self._taken += count
            if count == _FRAME_RECORDS:
                self._sinks.wake()  # a backlog must not pile up in their queues

    def _record(self, numbers: range, fields: list[Any]) -> None:
        steps, epochs, times, phases, logged, media = (
            fields[place::_DRAFT_FIELDS] for place in range(_DRAFT_FIELDS)
        )
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._wait_for_devices(logged)
        scalars = [each if type(each) is dict else means_of_entries(each) for each in logged]
        batch = batch_of_fields(numbers, steps, epochs, times, phases, scalars)
        if any(has_deferred(column) for each in batch.groups for column in each.scalars.values()):
            scalars = [resolve_all(each) for each in scalars]
            batch = batch_of_fields(numbers, steps, epochs, times, phases, scalars)
        self._journal.append(batch)
        # If a name has both a number and media, the media become NAME/media.
        media_by_number = {
            number: {f"{name}/media" if name in values else name: each[name] for name in each}
            for number, values, each in compress(zip(numbers, scalars, media, strict=True), media)
        }
        self._sinks.put_records(batch, media_by_number)

    def _wait_for_devices(self, logged: list[Any]) -> None:
        """Poll, since a GPU can hang behind a collective, and that is when alerts matter most."""
        entries = chain.from_iterable([(it, 1)] if type(it) is dict else it for it in logged)
        for value in deferred_in(entries):
            while not value.has_arrived():
                time.sleep(_DEVICE_POLL)
                if time.monotonic() > self._device_deadline:
                    raise HistoryError(
                        "The GPU has not finished its work, so the last records were not written. "
                        "A resume runs their steps again."
                    )
                if self._tick_if_due():  # which shows that the process is alive
                    self._progress()
                    self._send_alerts_ahead()

    def _send_alerts_ahead(self) -> None:
        for place, (number, item) in enumerate(list(self._between)):
            if isinstance(item, Alert):
                self._between[place] = number, None
                self._sinks.put_event(item)
        self._sinks.wake()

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
