"""The options that all dashboards share."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from traincore._plugins.options import option
from traincore._records import Record


@dataclass(kw_only=True)
class Dashboard:
    """A base for sinks that let the user choose metrics and thin the training points."""

    keys: Sequence[str] = option(("*",), help="Glob patterns of the full names to show.")
    every: int = option(1, help="Show the training numbers of every Nth step.", at_least=1)

    def select(self, record: Record) -> dict[str, Any]:
        """The record's values that are to be shown, by full name. Media are never thinned."""
        thinned = record.phase == "train" and record.step % self.every != 0
        full_names = self._full_names.setdefault(record.phase, {})
        selected = {}
        for name, value in (record.media if thinned else record.values).items():
            if name not in full_names:
                full_name = f"{record.phase}/{name}"
                wanted = any(fnmatchcase(full_name, pattern) for pattern in self.keys)
                full_names[name] = full_name if wanted else ""
            if full_name := full_names[name]:
                selected[full_name] = value
        return selected

    @cached_property
    def _full_names(self) -> dict[str, dict[str, str]]:
        """By phase and bare name; empty for a name that `keys` leaves out."""
        return {}
