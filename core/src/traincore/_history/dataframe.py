"""The histories of runs as one pandas data frame."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from traincore._folder.hparams import flatten_hparams
from traincore._folder.run_file import read_run_file
from traincore._history.columns import Array, Rows, iter_chunks, rows_of
from traincore._history.rows import RowShape
from traincore._history.search import Paths, find_runs
from traincore._types.errors import ConfigError, HistoryError, suggest
from traincore._types.names import join_name
from traincore._utils.messages import warn

_POSITION = {"step": np.int64, "epoch": np.int64, "time": np.float64}
_HPARAMS = "hparams."


def dataframe(
    path: Paths,
    *,
    metrics: str | Iterable[str] | None = None,
    phases: str | Iterable[str] | None = None,
) -> Any:
    """Return a `pandas.DataFrame` of a run, a folder of runs, or a list of these.

    It has a row for each record, and the columns `run`, `phase`, `step`, `epoch`, `time`, one for
    each logged name, and `hparams.NAME` for each hparam. `metrics` limits it to some full names,
    bare names or glob patterns, and to the records that hold any of them. `phases` limits it to
    the records of those phases.
    """
    try:
        pandas = import_module("pandas")
    except ImportError:
        raise ConfigError(
            "traincore.dataframe needs pandas, the extra [pandas]: pip install pandas"
        ) from None
    selection = _Selection(metrics, phases)
    runs = _read_runs(find_runs(path), selection)
    selection.check()

    lengths = [run.length for run in runs]
    columns = {"run": _repeated(pandas, [run.name for run in runs], lengths)}
    placed = [(rows, place) for run in runs for rows, place in run.rows]
    columns["phase"] = _phases(pandas, placed, sum(lengths))
    columns |= _numeric_columns(placed, sum(lengths), selection)
    for name in {name: None for run in runs for name in run.hparams}:
        values = [_hashable(run.hparams.get(name)) for run in runs]
        columns[_HPARAMS + name] = _repeated(pandas, values, lengths)
    return pandas.DataFrame(columns, copy=False)


class _Selection:
    """The metrics and phases that were asked for, and those that were seen."""

    def __init__(
        self, metrics: str | Iterable[str] | None, phases: str | Iterable[str] | None
    ) -> None:
        self._metrics, self._phases = _as_list("metrics", metrics), _as_list("phases", phases)
        self.names: dict[RowShape, list[str]] = {}
        """For each shape that was seen, the names to keep."""

    def wants(self, shape: RowShape) -> bool:
        is_wanted_phase = self._phases is None or shape.phase in self._phases
        if shape not in self.names:
            self.names[shape] = [
                name
                for name in shape.names
                if self._metrics is None or any(_is_named(p, shape, name) for p in self._metrics)
            ]
        return is_wanted_phase and (self._metrics is None or bool(self.names[shape]))

    def check(self) -> None:
        phases = {shape.phase: None for shape in self.names}
        for phase in self._phases or ():
            if phase not in phases:
                raise _unknown("phase", phase, phases)
        logged = [(shape, name) for shape in self.names for name in shape.names]
        for pattern in self._metrics or ():
            if not any(_is_named(pattern, shape, name) for shape, name in logged):
                names = {join_name(s.phase, n) if "/" in pattern else n: None for s, n in logged}
                raise _unknown("metric", pattern, names)


def _as_list(argument: str, given: str | Iterable[str] | None) -> list[str] | None:
    if given is None:
        return None
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{argument} is {given!r:.100}. Pass a name, or a list of names.")
    return names


def _is_named(pattern: str, shape: RowShape, name: str) -> bool:
    spellings = name, join_name(shape.phase, name)
    return any(each == pattern or fnmatchcase(each, pattern) for each in spellings)


def _unknown(kind: str, name: str, known: Collection[str]) -> ConfigError:
    choices = f"Choose from: {', '.join(known):.2000}." if known else "Nothing was logged yet."
    return ConfigError(f"No run has a {kind} {name!r}.{suggest(name, known)} {choices}")


_Placed = tuple[Rows, Array | slice]
"""Some records, and their rows in the frame."""


class _Run(NamedTuple):
    name: str
    hparams: dict[str, Any]
    length: int
    rows: list[_Placed]


def _read_runs(folders: dict[str, Path], selection: _Selection) -> list[_Run]:
    """One run that cannot be read does not keep the user from the others."""
    runs, errors, start = [], [], 0
    for name, folder in folders.items():
        try:
            info = read_run_file(folder)
            by_chunk = [list(rows_of(chunk, selection.wants)) for chunk in iter_chunks(folder)]
        except HistoryError as error:
            errors.append((name, error))
            continue
        placed: list[_Placed] = []
        end = start
        for found in by_chunk:
            placed += _place(found, end)
            end += sum(len(rows.numbers) for rows in found)
        runs.append(_Run(name, flatten_hparams(info.hparams) if info else {}, end - start, placed))
        start = end
    if not runs:
        raise errors[0][1]
    for name, problem in errors:
        warn(f"the run {name!r} is left out of the data frame: {problem}")
    return runs


def _place(found: list[Rows], start: int) -> Sequence[_Placed]:
    """Give a chunk's records the frame's rows from `start` on, in the order of their numbers."""
    if len(found) <= 1:
        return [(rows, slice(start, start + len(rows.numbers))) for rows in found]
    order = np.concatenate([rows.numbers for rows in found]).argsort(kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(start, start + len(order))
    ends = np.cumsum([len(rows.numbers) for rows in found])
    placed = list(zip(found, np.split(places, ends[:-1]), strict=True))
    placed.sort(key=lambda each: int(each[1][0]))
    return placed


def _phases(pandas: Any, placed: Sequence[_Placed], length: int) -> Any:
    phases: dict[str, int] = {}
    codes = np.empty(length, np.int32)
    for rows, place in placed:
        codes[place] = phases.setdefault(rows.shape.phase, len(phases))
    return pandas.Categorical.from_codes(codes, list(phases)).set_categories(sorted(phases))


def _numeric_columns(
    placed: Sequence[_Placed], length: int, selection: _Selection
) -> dict[str, Array]:
    integers: Counter[str] = Counter()
    for rows, _ in placed:
        for name in selection.names[rows.shape]:
            integers[name] += len(rows.numbers) if rows.values(name).dtype.kind == "i" else 0
    position: dict[str, Array] = {name: np.empty(length, kind) for name, kind in _POSITION.items()}
    logged = {
        name: np.empty(length, np.int64) if count == length else np.full(length, np.nan)
        for name, count in integers.items()
    }
    for rows, place in placed:  # the outer loop, so that the rows stay in the CPU's cache
        for name, column in position.items():
            column[place] = rows.fields[name]
        for name in selection.names[rows.shape]:
            logged[name][place] = rows.values(name)
    return position | {_column_name(name): column for name, column in logged.items()}


def _column_name(name: str) -> str:
    is_taken = name in ("run", "phase", *_POSITION) or name.startswith((_HPARAMS, "'"))
    return f"'{name}" if is_taken else name


def _repeated(pandas: Any, values: list[Any], lengths: list[int]) -> Any:
    """A column with a value for each run. Text is categorical, which takes a byte for each row."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {str}:
        return pandas.Categorical(values).repeat(lengths)
    if kinds == {int} and None in values:  # floats could hold the gaps, but not every seed
        return pandas.array(values).repeat(lengths)
    return pandas.Series(values).to_numpy().repeat(lengths)


def _hashable(value: Any) -> Any:
    """So that any hparam can be grouped by."""
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value
