"""One run's status, hparams and results, read from its folder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from traincore import BestValue, Series, flatten_hparams, iter_chunks, read_run

Mode = Literal["min", "max"]
MODES: tuple[Mode, ...] = ("min", "max")
OWN_COLUMNS = ("run", "status", "step")


class Column(NamedTuple):
    """Something that runs can be chosen, sorted or grouped by."""

    kind: Literal["own", "hparam", "metric"]
    name: str
    """A metric's is its full name, with `:min` or `:max` for an extreme."""


class _Best(NamedTuple):
    value: float
    step: int
    number: int


@dataclass
class RunResult:
    """A run's line in the table."""

    run: str
    path: Path
    status: str = "unreadable"
    step: int | None = None
    epoch: int = 0
    """That of the last record."""
    hparams: dict[str, Any] = field(default_factory=dict)
    logged: list[str] = field(default_factory=list)
    """The full names of all its metrics."""
    values: dict[str, float] = field(default_factory=dict)
    """Of the metrics that were read: by full name, and with `:min` and `:max`."""
    _best: dict[str, _Best] = field(default_factory=dict)

    def get(self, column: Column) -> Any:
        """Returns None if the run has no such value."""
        if column.kind == "own":
            return getattr(self, column.name)
        return (self.hparams if column.kind == "hparam" else self.values).get(column.name)

    def read_run_file(self) -> None:
        info = read_run(self.path)
        self.status, self.hparams = info.status, flatten_hparams(info.hparams)

    def read_history(self, is_wanted: Callable[[str], bool]) -> None:
        """Find all the names, and the last, lowest and highest values of the wanted ones."""
        logged: dict[str, bool] = {}
        last: dict[str, float] = {}
        self._best, chunk = {}, None
        for chunk in iter_chunks(self.path):
            for name in chunk.metrics:
                if name not in logged:
                    logged[name] = is_wanted(name)
                if logged[name]:
                    series = chunk.series(name)
                    last[name] = series.values[-1].item()
                    self._note_extremes(name, series)
        self.step, self.epoch = (chunk.last.step, chunk.last.epoch) if chunk else (0, 0)
        self.logged = list(logged)
        self.values = {column: best.value for column, best in self._best.items()} | last

    def go_back_to(self, extreme: str) -> None:
        """Replace the step and the last values with those as of an extreme, such as `x:min`."""
        best, unsettled = self._best.get(extreme), set(self.logged).intersection(self.values)
        self.step, self.values = None, {name: each.value for name, each in self._best.items()}
        if best is None or np.isnan(best.value):
            return
        self.step = best.step
        for chunk in iter_chunks(self.path):
            if not unsettled or chunk.first.step > best.step:
                break
            for name in unsettled.intersection(chunk.metrics):
                series = chunk.series(name)
                # A step may have several evaluations. The best record's own values count.
                earlier = np.flatnonzero(series.steps <= best.step)
                if (later := earlier[series.numbers[earlier] >= best.number]).size:
                    unsettled.remove(name)
                if earlier.size:
                    self.values[name] = series.values[
                        later[0] if later.size else earlier[-1]
                    ].item()

    def _note_extremes(self, name: str, series: Series) -> None:
        for mode, extreme in zip(MODES, (np.fmin, np.fmax), strict=True):  # they pass over NaN
            at = np.argmax(series.values == extreme.reduce(series.values))
            found = _Best(
                *(each[at].item() for each in (series.values, series.steps, series.numbers))
            )
            known = self._best.setdefault(f"{name}:{mode}", found)
            if BestValue(mode, value=known.value).is_beaten_by(found.value):
                self._best[f"{name}:{mode}"] = found
