"""On rank 0: making one stream of records out of every rank's."""

from collections.abc import Callable, Iterable
from typing import Final

from traincore._types.events import Event
from traincore._values.draft import Draft
from traincore._values.numbers import resolve

Item = tuple[int, Draft | Event]
"""A draft or event, with the beat in which it was made. See `Ranks` for beats."""

_PHASE: Final = 3  # places in a draft
_ENTRIES: Final = 4


def portable(draft: Draft) -> Draft:
    """The draft with plain numbers and no media, to be sent to rank 0."""
    step, epoch, time, phase, entries, _ = draft
    plain = [({k: resolve(v) for k, v in numbers.items()}, resolve(w)) for numbers, w in entries]
    return step, epoch, time, phase, list(plain), None


class RecordMerger:
    def __init__(self, write: Callable[[Draft], None], announce: Callable[[Event], None]) -> None:
        self._write = write
        self._announce = announce
        self._by_beat: dict[int, dict[int, list[Draft | Event]]] = {}

    def add(self, rank: int, items: Iterable[Item]) -> None:
        for beat, item in items:
            self._by_beat.setdefault(beat, {}).setdefault(rank, []).append(item)

    def release(self, before: float) -> None:
        """Pass on the beats below a number, of which every rank has sent all."""
        for beat in sorted(beat for beat in self._by_beat if beat < before):
            by_rank = self._by_beat.pop(beat)
            for item in _merged([by_rank[rank] for rank in sorted(by_rank)]):
                if isinstance(item, Event):
                    self._announce(item)
                else:
                    self._write(item)


def _merged(streams: list[list[Draft | Event]]) -> list[Draft | Event]:
    """The ranks' Nth records of the same step, or of the run itself, become one."""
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
