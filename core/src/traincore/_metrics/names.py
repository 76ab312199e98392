"""The names that a run has logged: their limit, and how each is reduced in each phase."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from traincore._types.errors import LogError
from traincore._types.names import join_name
from traincore._utils.messages import warn
from traincore._values.numbers import MAX_NAMES, check_name
from traincore._values.reductions import REDUCTIONS, check_reduce


class LoggedNames:
    """Checks each name once, when a phase first logs it. Iterating gives the bare names."""

    def __init__(self, *, gives_hints: bool) -> None:
        self._gives_hints = gives_hints
        self._all: dict[str, None] = {}
        self._checked: defaultdict[tuple[str, str], set[str]] = defaultdict(set)

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def checked(self, phase: str, reduce: str) -> set[str]:
        """The names that need no call of `add`. The set stays up to date."""
        check_reduce(reduce)
        return self._checked[phase, reduce]

    def add(self, name: str, phase: str, reduce: str) -> None:
        """Raises `LogError` if the name cannot be logged so."""
        check_name(name)
        if name not in self._all and len(self._all) >= MAX_NAMES:
            raise LogError(
                f"Cannot log {name!r}: a run may use {MAX_NAMES:,} names, over all its attempts. "
                "Keep steps and ids out of names, or log a traincore.Table."
            )
        for earlier in REDUCTIONS:
            if name in self._checked.get((phase, earlier), ()):
                raise LogError(
                    f"Cannot log {name!r} with reduce={reduce!r}: the phase {phase!r} has it with "
                    f"reduce={earlier!r}. Pass the same each time, or use two names."
                )
        self._all[name] = None
        self._checked[phase, reduce].add(name)
        if self._gives_hints and (bare := name.removeprefix(f"{phase}/")) not in (name, ""):
            self._gives_hints = False
            warn(
                f"{name!r} is logged as {join_name(phase, name)!r}, because every name gets its "
                f"phase in front. Log {bare!r} if you want {name!r}."
            )

    def inherit(self, names: Iterable[str]) -> None:
        """Count the names of earlier attempts, unless the run is past the limit already.

        It can be: a metric object counts as one name, but records hold all of its results.
        """
        if len(both := self._all | dict.fromkeys(names)) <= MAX_NAMES:
            self._all = both
