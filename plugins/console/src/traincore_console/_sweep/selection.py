"""Finds the runs that a command is about, and reads no more of them than it needs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from traincore import TraincoreError, find_runs, warn
from traincore_console._sweep.conditions import Condition, Filter
from traincore_console._sweep.names import Names, metric_columns
from traincore_console._sweep.results import Column, RunResult
from traincore_console._text import printable


class Sweep:
    """The runs in some folders. `runs` shrinks as the conditions are applied."""

    def __init__(self, folders: Sequence[Path], where: Sequence[str]) -> None:
        """Reads each `run.json`, and applies the conditions that need nothing else."""
        conditions = list(map(Condition, where))
        self._all = [RunResult(name, path) for name, path in find_runs(folders).items()]
        self._damaged = {run.run for run in self._all if not _succeeds(run.read_run_file)}
        self.runs, self._waiting = self._all, []
        names = self.names
        for condition in conditions:
            if condition.is_known_to(names) and _is_final(
                found := condition.bind(names, self._all)
            ):
                self.runs = list(filter(found.accepts, self.runs))
            else:
                self._waiting.append(condition)

    @property
    def found(self) -> int:
        return len(self._all)

    @property
    def names(self) -> Names:
        """Every run's hparams, and the metrics of those whose history has been read."""
        return Names(self._all)

    def read(
        self,
        patterns: Iterable[str] = (),
        also: Callable[[str], bool] = lambda name: False,
        *,
        needs_run_file: bool = True,
    ) -> None:
        """Read the metrics that a pattern or a condition names, or that `also` takes."""
        patterns = [*patterns, *(each.name for it in self._waiting for each in it.readings)]

        def is_wanted(name: str) -> bool:
            return also(name) or any(metric_columns(pattern, [name]) for pattern in patterns)

        for run in self.runs:
            if run.run not in self._damaged or not needs_run_file:
                self.guard(run, partial(run.read_history, is_wanted))

    def guard(self, run: RunResult, reading: Callable[[], None]) -> None:
        """One run that cannot be read does not keep the user from the others."""
        if not _succeeds(reading):
            self._damaged.add(run.run)
            run.status, run.step, run.hparams, run.logged, run.values = (
                "unreadable",
                None,
                {},
                [],
                {},
            )

    def filter(self) -> None:
        """Apply the remaining conditions."""
        names = self.names
        filters = [each.bind(names, self._all) for each in self._waiting] if self.runs else []
        self.runs = [run for run in self.runs if all(each.accepts(run) for each in filters)]


def _is_final(found: Filter) -> bool:
    """Whether the history cannot change its verdict. It can make a status `unreadable`."""
    return found.column.kind == "hparam" or found.column == Column("own", "run")


def _succeeds(reading: Callable[[], None]) -> bool:
    try:
        reading()
    except TraincoreError as error:
        warn(printable(str(error)))
        return False
    return True
