"""A sink's bounded queue. Putting never blocks, and no number is ever lost.

Records that overflow are forgotten here and read from the journal when their turn comes. Only
what the journal does not hold, media and events, can be lost, and that is counted.
"""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice

from traincore._history.reader import JournalReader
from traincore._types.events import Event, PassEnded, PassStarted, Progress
from traincore._types.records import Media, Record, with_media

BATCH_RECORDS = 4096
MAX_VALUES = 600_000
MAX_MEDIA_BYTES = 256 << 20
MAX_EVENTS = 10_000
_MEDIA_OVERHEAD = 1024  # so that tiny values are bounded too


class SinkQueue:
    """The records, media and events that wait for one sink, in the order of logging."""

    def __init__(self, journal: JournalReader, last_number: int) -> None:
        self.taken = 0
        """The number of the last record that the sink has taken."""
        self.last_number = last_number
        self.lost_media = self.lost_events = 0
        self._journal = journal
        self._lock = threading.Lock()
        self._batches: deque[Sequence[Record]] = deque()
        self._values = 0
        self._media: dict[int, tuple[Mapping[str, Media], int]] = {}  # each with its size
        self._media_bytes = 0
        self._events: deque[tuple[int, Event]] = deque()  # each with the number that it follows

    def put_records(
        self, records: Sequence[Record], media: Mapping[int, Mapping[str, Media]]
    ) -> None:
        with self._lock:
            self.last_number = records[-1].number
            self._batches.append(records)
            self._values += _value_count(records)
            while self._values > MAX_VALUES and len(self._batches) > 1:
                self._values -= _value_count(self._batches.popleft())
            for number, by_name in media.items():
                self._put_media(number, by_name)

    def put_event(self, event: Event) -> None:
        with self._lock:
            if self._events and isinstance(self._events[-1][1], Progress):
                self._events.pop()  # out of date by now
            if len(self._events) >= MAX_EVENTS:
                self._make_room_for_events()
            self._events.append((self.last_number, event))

    def take(self) -> Event | Sequence[Record] | None:
        """The next delivery, or None if there is none. Called from the sink's thread alone."""
        while True:
            with self._lock:
                until = self._events[0][0] if self._events else self.last_number
                if until <= self.taken:
                    return self._events.popleft()[1] if self._events else None
                records = self._queued_records(until)
                if self._batches:
                    until = min(until, self._batches[0][0].number - 1)
            records = records or list(islice(self._journal.read(self.taken, until), BATCH_RECORDS))
            if records:
                self.taken = records[-1].number
                return self._add_media(records)
            self.taken = until  # a damaged stretch, which the reader has reported

    @property
    def waiting_media(self) -> int:
        with self._lock:
            return sum(len(by_name) for by_name, _ in self._media.values())

    def _queued_records(self, until: int) -> list[Record]:
        records: list[Record] = []
        while self._batches and len(records) < BATCH_RECORDS:
            batch, done = self._batches[0], self.taken + len(records)
            if batch[0].number > done + 1 or batch[-1].number > until:
                break
            self._values -= _value_count(self._batches.popleft())
            records += batch[done + 1 - batch[0].number :]
        return records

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

    def _add_media(self, records: list[Record]) -> list[Record]:
        with self._lock:
            for index, record in enumerate(records if self._media else ()):
                if record.number in self._media:
                    by_name, size = self._media.pop(record.number)
                    self._media_bytes -= size
                    records[index] = with_media(record, by_name)
        return records

    def _make_room_for_events(self) -> None:
        """Drop the events about passes first, and then the oldest of the others."""
        about_passes = (PassStarted, Progress, PassEnded)
        kept = [entry for entry in self._events if not isinstance(entry[1], about_passes)]
        self.lost_events += max(len(kept) - MAX_EVENTS // 2, 0)
        self._events = deque(kept[-MAX_EVENTS // 2 :])


def _value_count(records: Sequence[Record]) -> int:
    """About how many values a batch holds, judged by its last record."""
    return len(records) * (len(records[-1].values) + 5)
