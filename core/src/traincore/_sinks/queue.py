"""A sink's bounded queue. Putting never blocks, and no number is ever lost.

Records that overflow are forgotten here and read from the journal when their turn comes. Only
what the journal does not hold, media and events, can be lost, and that is counted.
"""

import threading
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from traincore._history.reader import JournalReader
from traincore._types.batches import RecordBatch, add_media, concatenate
from traincore._types.events import Event, PassEnded, PassStarted, Progress
from traincore._types.records import Media

BATCH_RECORDS = 4096
MAX_VALUES = 600_000
MAX_MEDIA_BYTES = 256 << 20
MAX_EVENTS = 10_000
_MEDIA_OVERHEAD = 1024  # so that tiny values are bounded too


class _Queued(NamedTuple):
    """A batch that waits, with the number of its first record and its share of `MAX_VALUES`."""

    records: RecordBatch
    first: int
    values: int


class SinkQueue:
    """The records, media and events that wait for one sink, in the order of logging."""

    def __init__(self, journal: JournalReader, last_number: int) -> None:
        self.taken = 0
        """The number of the last record that the sink has taken."""
        self.last_number = last_number
        self.lost_media = self.lost_events = 0
        self._journal = journal
        self._lock = threading.Lock()
        self._batches: deque[_Queued] = deque()
        self._values = 0
        self._media: dict[int, tuple[Mapping[str, Media], int]] = {}  # each with its size
        self._media_bytes = 0
        self._events: deque[tuple[int, Event]] = deque()  # each with the number that it follows

    def put_records(self, records: RecordBatch, media: Mapping[int, Mapping[str, Media]]) -> None:
        """Take the next records. `media` is by their numbers."""
        values = sum(len(group.numbers) * (len(group.scalars) + 5) for group in records.groups)
        with self._lock:
            self._batches.append(_Queued(records, self.last_number + 1, values))
            self.last_number += len(records)
            self._values += values
            while self._values > MAX_VALUES and len(self._batches) > 1:
                self._values -= self._batches.popleft().values
            for number, by_name in media.items():
                self._put_media(number, by_name)

    def put_event(self, event: Event) -> None:
        with self._lock:
            if self._events and isinstance(self._events[-1][1], Progress):
                self._events.pop()  # out of date by now
            if len(self._events) >= MAX_EVENTS:
                self._make_room_for_events()
            self._events.append((self.last_number, event))

    def take(self) -> Event | RecordBatch | None:
        """The next delivery, or None if there is none. Called from the sink's thread alone."""
        while True:
            with self._lock:
                until = self._events[0][0] if self._events else self.last_number
                if until <= self.taken:
                    return self._events.popleft()[1] if self._events else None
                batches = self._queued_batches(until)
                if self._batches:
                    until = min(until, self._batches[0].first - 1)
            if batches := batches or self._journal_batches(until):
                records = concatenate(batches)
                self.taken = max(group.numbers[-1] for group in records.groups)
                return self._add_media(records)
            self.taken = until  # a damaged stretch, which the reader has reported

    @property
    def waiting_media(self) -> int:
        with self._lock:
            return sum(len(by_name) for by_name, _ in self._media.values())

    def _queued_batches(self, until: int) -> list[RecordBatch]:
        """Batches are taken whole: an event, or a frame of the journal, never ends inside one."""
        batches, done, end = [], self.taken, min(until, self.taken + BATCH_RECORDS)
        while self._batches and self._batches[0].first == done + 1 <= end:
            records, _, values = self._batches.popleft()
            batches.append(records)
            self._values -= values
            done += len(records)
        return batches

    def _journal_batches(self, until: int) -> list[RecordBatch]:
        batches = []
        for rows in self._journal.read_packed(self.taken, until):
            batches.append(rows.batch())
            if rows.numbers[-1] >= self.taken + BATCH_RECORDS:
                break
        return batches

    def _put_media(self, number: int, by_name: Mapping[str, Media]) -> None:
        kept, bytes_before = {}, self._media_bytes
        for name, value in by_name.items():
            size = value.nbytes + _MEDIA_OVERHEAD
            if self._media_bytes + size <= MAX_MEDIA_BYTES or not self._media_bytes:
                kept[name] = value
                self._media_bytes += size
            else:
                self.lost_media += 1
        if kept:
            self._media[number] = kept, self._media_bytes - bytes_before

    def _add_media(self, records: RecordBatch) -> RecordBatch:
        media = {}
        with self._lock:
            numbers = records.interleave(group.numbers for group in records.groups)
            for index, number in enumerate(numbers if self._media else ()):
                if number in self._media:
                    media[index], size = self._media.pop(number)
                    self._media_bytes -= size
        return add_media(records, media)

    def _make_room_for_events(self) -> None:
        """Drop the events about passes first, and then the oldest of the others."""
        about_passes = (PassStarted, Progress, PassEnded)
        kept = [entry for entry in self._events if not isinstance(entry[1], about_passes)]
        self.lost_events += max(len(kept) - MAX_EVENTS // 2, 0)
        self._events = deque(kept[-MAX_EVENTS // 2 :])
