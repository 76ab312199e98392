"""Builds each metric's panel from the runs' histories."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from traincore import split_name
from traincore_console._curves.panels import Array, Curve, Panel, Points
from traincore_console._curves.streams import Sampler, Smoother, Thinner
from traincore_console._curves.x_axis import XAxis
from traincore_console._smoothing import is_loss, is_rate_or_counter


class _Trace:
    """One metric of one run, thinned both as it is and smoothed."""

    def __init__(self, name: str, smoothing: float) -> None:
        self.raw, self.smoothed, self.non_finite = Thinner(), Thinner(), Thinner()
        self.is_counting = not is_loss(split_name(name)[1])
        """Whether it is whole, and has never fallen."""
        self._smoother = Smoother(smoothing) if smoothing else None

    def add(self, points: Points) -> None:
        is_finite = np.isfinite(points.y)
        self.non_finite.add(Points(points.x, points.x).where(~is_finite))
        x, y = points = points.where(is_finite)
        if self.is_counting:
            values = np.concatenate([self.raw.points.y[-1:], y])
            self.is_counting = bool((values[1:] >= values[:-1]).all() and (y % 1 == 0).all())
        self.raw.add(points)
        if self._smoother:
            self.smoothed.add(Points(x, self._smoother(y)))

    def curve(self, is_smoothed: bool) -> Curve:
        if is_smoothed:
            return Curve(self.smoothed.points, self.non_finite.points.x, raw=self.raw.points)
        return Curve(self.raw.points, self.non_finite.points.x)


def read_panels(
    runs: Mapping[str, Path], names: Sequence[str], x_axis: XAxis, smoothing: float
) -> list[Panel]:
    """A panel for each name, with a curve for each run that has it."""
    weights = {name: smoothing if _may_be_noisy(name) else 0 for name in names}
    traces: dict[str, dict[str, _Trace]] = {name: {} for name in names}
    for label, folder in runs.items():
        for name, points in x_axis.read(folder, weights):
            if points.x.size:
                traces[name].setdefault(label, _Trace(name, weights[name])).add(points)
    panels = []
    for name, by_label in traces.items():
        weight = 0 if all(trace.is_counting for trace in by_label.values()) else weights[name]
        curves = {label: trace.curve(bool(weight)) for label, trace in by_label.items()}
        panels += [Panel(name, weight, curves)] if curves else []
    return panels


def _may_be_noisy(name: str) -> bool:
    """The points of other phases than `train` are already means."""
    phase, bare_name = split_name(name)
    return phase == "train" and not is_rate_or_counter(bare_name)


def average_panels(
    panels: Sequence[Panel], groups: Mapping[str, Mapping[str, Path]], x_axis: XAxis
) -> list[Panel]:
    """Replace the runs' curves with a mean for each group. `groups` has its runs by label.

    Thinned curves cannot be averaged, as each has kept the extremes of its own noise. So the runs
    are read again, for their true values wherever any of them has kept a point.
    """
    averaged = {panel.name: Panel(panel.name, panel.smoothing) for panel in panels}
    for label, runs in groups.items():
        members = {p.name: [p.curves[run] for run in runs if run in p.curves] for p in panels}
        means = {name: _Mean(curves) for name, curves in members.items() if curves}
        for folder in runs.values():
            samplers = {name: Sampler(mean.x) for name, mean in means.items()}
            smoothers = {name: Smoother(averaged[name].smoothing) for name in means}
            for name, points in x_axis.read(folder, means):
                x, y = points.where(np.isfinite(points.y))
                samplers[name].add(Points(x, smoothers[name](y)))
            for name, sampler in samplers.items():
                means[name].add(sampler.values)
        for name, mean in means.items():
            averaged[name].curves[label] = mean.curve(len(runs))
    return list(averaged.values())


class _Mean:
    """The running mean and variance of curves, by Welford's method."""

    def __init__(self, curves: Sequence[Curve]) -> None:
        self.x = np.unique(np.concatenate([curve.line.x for curve in curves]))
        self._non_finite = np.unique(np.concatenate([curve.non_finite for curve in curves]))
        self._count, self._mean, self._squares = np.zeros((3, len(self.x)))

    def add(self, values: Array) -> None:
        has = ~np.isnan(values)
        offsets = values[has] - self._mean[has]
        self._count[has] += 1
        self._mean[has] += offsets / self._count[has]
        self._squares[has] += offsets * (values[has] - self._mean[has])

    def curve(self, runs: int) -> Curve:
        deviation = np.sqrt(self._squares / np.where(self._count > 1, self._count - 1, np.nan))
        # Where the count changes, so that the band ends where it should.
        changes = np.flatnonzero(np.diff(self._count))
        places = [changes, changes + 1]
        for edge in self._mean, self._mean + np.nan_to_num(deviation):
            (thinner := Thinner()).add(Points(self.x, np.nan_to_num(edge)))
            places.append(thinner.places)
        kept = np.unique(np.concatenate(places))
        return Curve(
            Points(self.x, self._mean).where(kept),
            self._non_finite,
            deviation=deviation[kept],
            is_partial=self._count[kept] < runs,
        )
