"""Weighted means of logged numbers, or the reduction that was asked for in their place.

Sums are taken in double precision, in the order of logging, so a mean that spans a resume equals
the unbroken one bit for bit.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import chain
from operator import add, itemgetter, mul
from typing import Any, cast

from traincore._types.batches import distinct_names, split
from traincore._utils.messages import warn
from traincore._values.numbers import Deferred, Value, has_deferred, resolve, resolve_all
from traincore._values.reductions import COMBINE

Entry = tuple[Mapping[str, Value], Value | str]
"""One call of `log`: numbers by name, and their weight, or a reduction other than the mean."""

Total = tuple[float, float | str, float | None]
"""The weighted sum, the weight, and the value itself while it is always the same.

Another reduction has its name in place of the weight, and its result in both other places.
"""

Totals = dict[str, Total]

_NOTHING = 0.0, 0, None
_FOLD_AT = 512
_LEFT_IN_FLIGHT = 128  # the newest may still be on the device
_BY_COLUMN_FROM = 16  # entries; for fewer, making the columns costs more than it saves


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


def deferred_in(entries: Iterable[Entry]) -> Iterator[Deferred]:
    values = (value for numbers, weight in entries for value in (*numbers.values(), weight))
    return (value for value in values if isinstance(value, Deferred))


def means_of_entries(entries: list[Entry]) -> dict[str, float]:
    if len(entries) == 1:
        return resolve_all(entries[0][0])
    totals: Totals = {}
    _fold(totals, entries)
    return means_of(totals)


def merge_totals(*parts: Totals) -> Totals:
    merged: Totals = {}
    for totals in parts:
        for name, total in totals.items():
            merged[name] = _merge(name, merged.get(name, _NOTHING), total)
    return merged


def means_of(*parts: Totals) -> dict[str, float]:
    """The results over one or several sets of totals."""
    return {
        name: total / cast(float, weight) if only is None else only
        for name, (total, weight, only) in merge_totals(*parts).items()
    }


def totals_to_state(by_key: Mapping[str, Totals]) -> dict[str, Any]:
    """For a checkpoint, whose weights are numbers in format 1. Reductions are listed apart."""
    state: dict[str, Any] = {"reductions": {}}
    for key, totals in by_key.items():
        reductions = {name: how for name, (_, how, _) in totals.items() if isinstance(how, str)}
        state[key] = totals | {name: (totals[name][0], 1, totals[name][2]) for name in reductions}
        state["reductions"][key] = reductions
    return state


def totals_from_state(state: Mapping[str, Any], key: str) -> Totals:
    reductions = state.get("reductions", {}).get(key, {})
    return {
        name: (total, reductions.get(name, weight), only)
        for name, (total, weight, only) in state[key].items()
    }


def _merge(name: str, before: Total, after: Total) -> Total:
    (old, old_weight, old_only), (new, new_weight, new_only) = before, after
    if not old_weight or not new_weight:
        return before if old_weight else after
    if not isinstance(old_weight, str) and not isinstance(new_weight, str):
        return old + new, old_weight + new_weight, new_only if new_only == old_only else None
    if isinstance(new_weight, str) and new_weight == old_weight:
        result = COMBINE[new_weight](old, new)
        return result, new_weight, result
    _warn_of_two_reductions(name)
    return after


@cache  # once for each name
def _warn_of_two_reductions(name: str) -> None:
    warn(
        f"{name!r} was logged with another reduce before the resume, or on another rank. "
        "Where the two meet, the earlier values are left out."
    )


def _fold(totals: Totals, entries: Sequence[Entry]) -> None:
    if len(entries) >= _BY_COLUMN_FROM:
        shapes, order = distinct_names([numbers for numbers, _ in entries])
        # A name that is in two groups would be summed out of order.
        if len(set(chain.from_iterable(shapes))) == sum(map(len, shapes)):
            for group in split(entries, order):
                _fold_by_column(totals, group)
            return
    _fold_in_turn(totals, entries)


def _fold_in_turn(totals: Totals, entries: Iterable[Entry]) -> None:
    for numbers, given_weight in entries:
        if isinstance(given_weight, str):
            for name, result in resolve_all(numbers).items():
                before = totals.get(name, _NOTHING)
                totals[name] = _merge(name, before, (result, given_weight, result))
            continue
        weight = resolve(given_weight)
        for name, given in numbers.items():
            value: float = given if type(given) is float else resolve(given)
            total, weights, only = before = totals.get(name, _NOTHING)
            if not weights:
                # An empty batch's NaN has no weight, so it must not reach the sum.
                totals[name] = float(value) * weight if weight else 0.0, weight, value
            elif isinstance(weights, str):
                totals[name] = _merge(name, before, (float(value) * weight, weight, value))
            elif weight:
                totals[name] = (
                    total + value * weight,
                    weights + weight,
                    only if value == only else None,
                )


def _fold_by_column(totals: Totals, entries: Sequence[Any]) -> None:
    """As `_fold_in_turn`, bit for bit, for entries with the same names, but with its loops in C."""
    weights = list(map(itemgetter(1), entries))
    if not {int, float}.issuperset(map(type, weights)) or 0 in weights:
        _fold_in_turn(totals, entries)
        return
    _fold_in_turn(totals, entries[:1])  # now each name has a mean with some weight
    names, weights = entries[0][0], weights[1:]
    is_weighted = weights.count(1) < len(weights)
    values = list(chain.from_iterable(map(dict.values, map(itemgetter(0), entries[1:]))))
    if has_deferred(values):
        values = list(map(resolve, values))
    weights_after = cache(lambda before: reduce(add, weights, before))
    for place, name in enumerate(names):
        (total, weight, only), column = totals[name], values[place :: len(names)]
        totals[name] = (
            # `sum` would not do: since Python 3.12 it rounds in a way of its own.
            reduce(add, map(mul, column, weights) if is_weighted else column, total),
            weights_after(weight),
            only if only is not None and column.count(only) == len(column) else None,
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
