"""Weighted means of logged numbers.

Sums are taken in double precision, in the order of logging, so a mean that spans a resume equals
the unbroken one bit for bit.
"""

from collections.abc import Iterable, Iterator, Mapping

from traincore._values.numbers import Value, resolve, resolve_all

Entry = tuple[Mapping[str, Value], Value]
"""One call of `log`: numbers by name, and their weight."""

Totals = dict[str, tuple[float, float, float | None]]
"""By name: the weighted sum, the weight, and the value itself while it is always the same."""

_NOTHING = 0.0, 0, None
_FOLD_AT = 512
_LEFT_IN_FLIGHT = 128  # the newest may still be on the device


class Means:
    """Running means in constant memory."""

    def __init__(self, totals: Totals | None = None) -> None:
        self._totals = dict(totals or {})
        self._entries: list[Entry] = []

    def extend(self, entries: Iterable[Entry]) -> None:
        self._entries += entries
        if len(self._entries) > _FOLD_AT:
            _fold(self._totals, self._entries[:-_LEFT_IN_FLIGHT])
            del self._entries[:-_LEFT_IN_FLIGHT]

    def totals(self) -> Totals:
        _fold(self._totals, self._entries)
        self._entries.clear()
        return dict(self._totals)


def means_of_entries(entries: list[Entry]) -> dict[str, float]:
    if len(entries) == 1:
        return resolve_all(entries[0][0])
    totals: Totals = {}
    _fold(totals, entries)
    return means_of(totals)


def merge_totals(*parts: Totals) -> Totals:
    merged: Totals = {}
    for totals in parts:
        for name, (total, weight, only) in totals.items():
            before = merged.get(name)
            if before is None or not before[1]:
                merged[name] = total, weight, only
            elif weight:
                merged[name] = (
                    before[0] + total,
                    before[1] + weight,
                    only if only == before[2] else None,
                )
    return merged


def means_of(*parts: Totals) -> dict[str, float]:
    """The means over one or several sets of totals."""
    return {
        name: total / weight if only is None else only
        for name, (total, weight, only) in merge_totals(*parts).items()
    }


def _fold(totals: Totals, entries: Iterable[Entry]) -> None:
    for numbers, given_weight in entries:
        weight = resolve(given_weight)
        for name, given in numbers.items():
            value: float = given if type(given) is float else resolve(given)
            total, weights, only = totals.get(name, _NOTHING)
            if not weights:
                # An empty batch's NaN has no weight, so it must not reach the sum.
                totals[name] = float(value) * weight if weight else 0.0, weight, value
            elif weight:
                totals[name] = (
                    total + value * weight,
                    weights + weight,
                    only if value == only else None,
                )


class PhaseMetrics(Mapping[str, float]):
    """The means of some entries, by full name, worked out only when they are read."""

    __slots__ = ("_entries", "_phase")

    def __init__(self, phase: str, entries: list[Entry]) -> None:
        self._phase = phase
        self._entries = entries

    def __getitem__(self, name: str) -> float:
        if entries := self._entries_of(name):
            return means_of_entries(entries)[""]
        raise KeyError(f"{name!r} was not logged here. These were: {', '.join(self) or 'none'}.")

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._entries_of(name))

    def __iter__(self) -> Iterator[str]:
        return iter({f"{self._phase}/{n}": None for numbers, _ in self._entries for n in numbers})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _entries_of(self, name: str) -> list[Entry]:
        for bare in (name.removeprefix(f"{self._phase}/"), name):
            if found := [({"": n[bare]}, weight) for n, weight in self._entries if bare in n]:
                return list(found)
        return []
