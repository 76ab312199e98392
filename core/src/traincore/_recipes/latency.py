"""`measure_latency`: how long one call of a model takes."""

from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import nn

from traincore._recipes.arguments import check_count, check_positive, check_run, no_batches
from traincore._recipes.models import Device, Placement, Precision, evaluating
from traincore._recipes.prediction import Forward, checked_forward, is_loader
from traincore._run.run import Run


@dataclass(frozen=True, kw_only=True)
class Latency:
    """The time that each measured call took. All times are in seconds."""

    seconds: tuple[float, ...]
    """The time of each call after the warm-up, in order."""
    limit: float | None = None
    """The `limit` that `measure_latency` was given."""

    @property
    def mean(self) -> float:
        """The mean time of a call."""
        return fmean(self.seconds)

    @property
    def share_under_limit(self) -> float | None:
        """The share of calls, from 0 to 1, that took at most `limit`. None without a limit."""
        limit = self.limit
        return None if limit is None else fmean(each <= limit for each in self.seconds)

    def percentile(self, percent: float) -> float:
        """The time at a percentile from 0 (the fastest call) to 100 (the slowest), interpolated."""
        return float(np.percentile(self.seconds, percent))

    def __repr__(self) -> str:
        times = ", ".join(f"{name} {1000 * value:.3g} ms" for name, value in _times(self).items())
        share = ""
        if self.limit is not None:
            share = f", {self.share_under_limit:.1%} under {1000 * self.limit:g} ms"
        return f"<Latency of {len(self.seconds)} calls: {times}{share}>"


def measure_latency(
    model: nn.Module,
    inputs: Any,
    forward: Forward | None = None,
    *,
    repeats: int = 100,
    warmup: int = 10,
    limit: float | None = None,
    device: Device = None,
    precision: Precision = None,
    run: Run | None = None,
    name: str = "latency",
) -> Latency:
    """Time `repeats` calls after `warmup` untimed ones, waiting for the device around each.

    `inputs` and `forward` are as for `predict`. A loader's batches are used in turn. Loading a
    batch and moving it to the device are not timed. With a `run`, the figures are logged under
    `name`.
    """
    check_count("repeats", repeats)
    check_count("warmup", warmup, least=0)
    if limit is not None:
        check_positive("limit", limit)
    if run is not None:
        check_run(run)
    forward = checked_forward(forward)
    placement = Placement(model, device, precision)
    seconds = []
    with evaluating(model):
        for batch in islice(cycle(inputs if is_loader(inputs) else [inputs]), warmup + repeats):
            batch = placement.move(batch)
            with placement.autocast():
                _synchronize(placement.device)
                start = perf_counter()
                forward(model, batch)
                _synchronize(placement.device)
                seconds.append(perf_counter() - start)
    if not seconds:
        raise no_batches("inputs")
    latency = Latency(seconds=tuple(seconds[warmup:]), limit=limit)
    if run is not None:
        figures = _times(latency) | {"share_under_limit": latency.share_under_limit}
        run.log({f"{name}/{key}": value for key, value in figures.items() if value is not None})
    return latency


def _times(latency: Latency) -> dict[str, float]:
    return {"mean": latency.mean} | {f"p{n}": latency.percentile(n) for n in (50, 90, 95, 99)}


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
