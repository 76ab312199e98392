"""The options that all dashboards share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache
from typing import Any

from traincore._plugins.options import option
from traincore._types.names import join_name
from traincore._types.records import Record


@dataclass(kw_only=True)
class Dashboard:
    """A base for sinks that let the user choose metrics and thin the training points."""

    keys: Sequence[str] = option(("*",), help="Glob patterns of the full names to show.")
    every: int = option(1, help="Show the training numbers of every Nth step.", at_least=1)

    def select(self, record: Record) -> dict[str, Any]:
        """The record's values that are to be shown, by full name. Media are never thinned."""
        thinned = record.phase == "train" and record.step % self.every != 0
        values = record.media if thinned else record.values
        full_names = self._full_names(record.phase, *values)
        selected = dict(zip(full_names, values.values(), strict=False))
        selected.pop("", None)
        return selected

    @cached_property
    def _full_names(self) -> Callable[..., tuple[str, ...]]:
        """From a phase and bare names to full ones, empty where `keys` leaves a name out."""

        @cache
        def full_name(phase: str, name: str) -> str:
            joined = join_name(phase, name)
            return joined if any(fnmatchcase(joined, pattern) for pattern in self.keys) else ""

        # Most records hold the same names as the one before.
        return lru_cache(64)(lambda phase, *names: tuple(full_name(phase, n) for n in names))
