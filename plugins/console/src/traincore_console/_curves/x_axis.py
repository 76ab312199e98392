"""`--x`: reads a run's metrics, in pieces, against the step, the epoch, the time or a metric."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from traincore import ConfigError, HistoryChunk, Series, iter_chunks, join_name, split_name
from traincore_console._curves.panels import Array, Points
from traincore_console._metric_names import metrics_named, unknown_name_error

Pieces = Iterator[tuple[str, Points]]
"""Metrics' full names, each with its next points."""

_TIME_UNITS = {"h": 3600, "min": 60, "s": 1}
_UNITS_TO_SPAN = 3


class XAxis(NamedTuple):
    """What the curves are drawn against."""

    label: str
    read: Callable[[Path, Collection[str]], Pieces]
    """Takes a run's folder and full names."""
    metric: str | None = None


def choose_x_axis(name: str, folders: Sequence[Path], logged: Sequence[str]) -> XAxis:
    if name == "step":
        return XAxis(name, _by_step)
    if name == "epoch":
        return XAxis(name, _by_epoch)
    if name == "time":
        longest = max(map(_duration, folders))
        unit = next((u for u, size in _TIME_UNITS.items() if longest >= _UNITS_TO_SPAN * size), "s")
        return XAxis(f"time ({unit})", partial(_by_time, unit=_TIME_UNITS[unit]))
    is_summed = name.endswith(":sum") and not metrics_named(name, logged)
    stem = name.removesuffix(":sum") if is_summed else name
    # The epoch's mean of a training value has the same bare name, and is never what is meant.
    found = (
        [train] if (train := join_name("train", stem)) in logged else metrics_named(stem, logged)
    )
    if len(found) > 1:
        raise ConfigError(f"--x {name!r} is ambiguous. Choose from: {', '.join(found)}.")
    if not found:
        known = ["step", "epoch", "time", *logged]
        raise unknown_name_error(f"Cannot draw against {name!r}: no run has it.", stem, known)
    label = f"{stem} (total)" if is_summed else stem
    return XAxis(label, partial(_by_metric, metric=found[0], is_summed=is_summed), found[0])


def _series_in(chunk: HistoryChunk, names: Collection[str]) -> Iterator[tuple[str, Series]]:
    return ((name, chunk.series(name)) for name in chunk.metrics if name in names)


def _points(x: Array, series: Series) -> Points:
    return Points(x.astype(float), series.values.astype(float))


def _by_step(folder: Path, names: Collection[str]) -> Pieces:
    for chunk in iter_chunks(folder):
        for name, series in _series_in(chunk, names):
            yield name, _points(series.steps, series)


def _by_epoch(folder: Path, names: Collection[str]) -> Pieces:
    """The first point of epoch 3 is at 3, and its others are spread evenly towards 4."""
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    for chunk in iter_chunks(folder):
        for name, series in _series_in(chunk, names):
            epochs, sizes = np.unique(series.epochs, return_counts=True)
            counts[name].update(dict(zip(epochs.tolist(), sizes.tolist(), strict=True)))
    seen: Counter[str] = Counter()
    for chunk in iter_chunks(folder):
        for name, series in _series_in(chunk, counts):
            epochs, sizes = np.array(sorted(counts[name].items())).T
            starts = sizes.cumsum() - sizes
            sizes[-1] = sizes[-2:].max()  # the last epoch may be unfinished
            places = np.arange(len(series.values)) + seen[name]
            seen[name] += len(places)
            own = np.searchsorted(starts, places, "right") - 1
            yield name, _points(epochs[own] + (places - starts[own]) / sizes[own], series)


def _timed_chunks(folder: Path) -> Iterator[tuple[HistoryChunk, float, float]]:
    """Each chunk, with what to subtract from its times and the seconds that came before it.

    The time between two attempts is left out, and so is that of the steps that a resume cut.
    """
    attempt, origin, elapsed = 0, 0.0, 0.0
    for chunk in iter_chunks(folder):
        if chunk.attempt != attempt:
            attempt, origin = chunk.attempt, chunk.first.time - elapsed
        yield chunk, origin, elapsed
        elapsed = max(elapsed, chunk.last.time - origin)


def _duration(folder: Path) -> float:
    return max((chunk.last.time - origin for chunk, origin, _ in _timed_chunks(folder)), default=0)


def _by_time(folder: Path, names: Collection[str], unit: int) -> Pieces:
    for chunk, origin, elapsed in _timed_chunks(folder):
        for name, series in _series_in(chunk, names):
            # A clock can be set back.
            seconds = np.maximum.accumulate(np.maximum(series.times - origin, elapsed))
            yield name, _points(seconds / unit, series)


def _by_metric(folder: Path, names: Collection[str], metric: str, is_summed: bool) -> Pieces:
    """Each point takes the metric's latest value at its step, and is left out if it has none."""
    known: Series | None = None
    waiting: list[tuple[str, Series]] = []
    for chunk in iter_chunks(folder):
        xs = chunk.series(metric)
        xs = xs._replace(values=xs.values.astype(float))
        if is_summed:
            before = known.values[-1] if known and known.values.size else 0
            xs = xs._replace(values=before + np.nancumsum(xs.values))
        known = Series(*map(np.concatenate, zip(known, xs, strict=True))) if known else xs
        last_step, waited, waiting = chunk.last.step, waiting, []
        for name, series in *waited, *_series_in(chunk, names):
            if split_name(name)[0] == split_name(metric)[0]:
                yield name, _joined(series, series.numbers, known.numbers, known.values)
                continue
            # The next chunk may hold the x of this one's last step.
            done, rest = _split(series, int(np.searchsorted(series.steps, last_step)))
            yield name, _joined(done, done.steps, known.steps, known.values)
            waiting += [(name, rest)] if rest.values.size else []
        known = _split(known, -1)[1]
    for name, series in waiting:
        assert known is not None
        yield name, _joined(series, series.steps, known.steps, known.values)


def _split(series: Series, at: int) -> tuple[Series, Series]:
    return Series(*(each[:at] for each in series)), Series(*(each[at:].copy() for each in series))


def _joined(series: Series, keys: Array, known_keys: Array, known: Array) -> Points:
    x = np.concatenate([[np.nan], known])[np.searchsorted(known_keys, keys, "right")]
    return _points(x, series).where(np.isfinite(x))
