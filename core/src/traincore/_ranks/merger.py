"""On rank 0: making one stream of records out of every rank's."""

from collections.abc import Callable, Iterable
from typing import Final

from traincore._types.events import Event
from traincore._values.draft import Draft
from traincore._values.means import Entry, deferred_in
from traincore._values.numbers import resolve, resolve_all

Item = tuple[int, Draft | Event]
"""A draft or event, with the sync point before which it was made. See `channel`."""

_PHASE: Final = 3  # places in a draft
_ENTRIES: Final = 4


def has_arrived(item: Draft | Event) -> bool:
    """Whether `to_plain` would not wait for a device."""
    entries = () if isinstance(item, Event) else item[_ENTRIES]
    return all(value.has_arrived() for value in deferred_in(entries))


def to_plain(draft: Draft) -> Draft:
    """The draft with plain numbers and no media, to be sent to rank 0."""
    step, epoch, time, phase, entries, _ = draft
    plain: list[Entry] = [
        (resolve_all(numbers), weight if isinstance(weight, str) else resolve(weight))
        for numbers, weight in entries
    ]
    return step, epoch, time, phase, plain, None


class RecordMerger:
    """Holds the ranks' drafts until all have arrived, and merges those of one step."""

    def __init__(self, write: Callable[[Draft], None], send_event: Callable[[Event], None]) -> None:
        self._write = write
        self._send_event = send_event
        self._by_sync_point: dict[int, dict[int, list[Draft | Event]]] = {}

    def add(self, rank: int, items: Iterable[Item]) -> None:
        for sync_point, item in items:
            self._by_sync_point.setdefault(sync_point, {}).setdefault(rank, []).append(item)

    def release(self, before: float) -> None:
        """Pass on the items of the sync points below `before`, which every rank has sent."""
        for sync_point in sorted(
            sync_point for sync_point in self._by_sync_point if sync_point < before
        ):
            by_rank = self._by_sync_point.pop(sync_point)
            for item in _merged([by_rank[rank] for rank in sorted(by_rank)]):
                if isinstance(item, Event):
                    self._send_event(item)
                else:
                    self._write(item)


def _merged(streams: list[list[Draft | Event]]) -> list[Draft | Event]:
    """Merge every rank's Nth `train` record into one, and likewise the Nth `run` record."""
    merged: list[Draft | Event] = []
    places: dict[tuple[str, int], int] = {}
    for stream in streams:
        counts = {"train": 0, "run": 0}
        for item in stream:
            if isinstance(item, Event) or (phase := item[_PHASE]) not in counts:
                merged.append(item)
                continue
            counts[phase] += 1
            place = places.setdefault((phase, counts[phase]), len(merged))
            if place == len(merged):
                merged.append(item)
            elif not isinstance(first := merged[place], Event):
                step, epoch, time, _, entries, media = first
                merged[place] = step, epoch, time, phase, entries + item[_ENTRIES], media
    return merged
