"""`evaluate`: one pass over a loader, with or without a run."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from traincore._errors import LogError
from traincore._recipes.arguments import check_kind, check_loader, no_batches
from traincore._recipes.models import Device, Placement, Precision, evaluating
from traincore._recipes.scoring import LossFunction, Scorer, is_metric
from traincore._records import Media
from traincore._run import Run


def evaluate(
    model: nn.Module,
    loss_fn: LossFunction,
    loader: Iterable[Any],
    *,
    metrics: Mapping[str, Any] | None = None,
    device: Device = None,
    precision: Precision = None,
    run: Run | None = None,
    name: str = "test",
) -> dict[str, float]:
    """Return the means over a loader of what `loss_fn` returns, weighted by batch size.

    `loss_fn`, `metrics`, `device` and `precision` are as for `fit`, but no loss is needed. With a
    `run`, this is an evaluation pass called `name`, and the result has what plugins logged too.
    """
    check_loader("loader", loader)
    placement = Placement(model, device, precision)
    if run is None:
        tally = Tally()
        if not score_all(Scorer(tally, loss_fn, metrics, placement), model, loader):
            raise no_batches("loader")
        return tally.results()
    check_kind("run", run, Run, "a traincore.Run")
    evaluate_in(run, name, Scorer(run, loss_fn, metrics, placement), model, loader)
    ours = (key for key in run.metrics if key.startswith(f"{name}/"))
    return {key.removeprefix(f"{name}/"): run.metrics[key] for key in ours}


def evaluate_in(run: Run, name: str, scorer: Scorer, model: nn.Module, loader: Any) -> None:
    if not score_all(scorer, model, run.evaluate(loader, name)):
        raise no_batches(f"The loader of {name!r}")


def score_all(scorer: Scorer, model: nn.Module, batches: Iterable[Any]) -> int:
    count = 0
    with evaluating(model):
        for batch in batches:
            scorer.score(model, batch)
            count += 1
    return count


class Tally:
    """Takes the place of a run: it keeps weighted means, and drops media."""

    def __init__(self) -> None:
        self.outputs: dict[str, Any] = {}
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)
        self._metrics: dict[str, Any] = {}

    def log(self, values: Mapping[str, object], weight: Any = 1) -> None:
        weight = _number("weight", weight)
        for name, value in values.items():
            if is_metric(value):
                self._metrics[name] = value
            elif not isinstance(value, Media):
                number = _number(name, value)
                self._sums[name] += number * weight if weight else 0  # an empty batch gives NaN
                self._weights[name] += weight

    def results(self) -> dict[str, float]:
        results = {k: self._sums[k] / w if w else math.nan for k, w in self._weights.items()}
        for name, metric in self._metrics.items():
            results |= _flattened(name, metric.compute())
        for metric in self._metrics.values():
            metric.reset()
        return results


def _flattened(name: str, result: Any) -> dict[str, float]:
    if isinstance(result, Mapping):
        return {k: v for key in result for k, v in _flattened(f"{name}/{key}", result[key]).items()}
    return {name: _number(name, result)}


def _number(name: str, value: Any) -> float:
    try:
        return float(torch.as_tensor(value, dtype=torch.float64, device="cpu").item())
    except (TypeError, ValueError, RuntimeError) as error:
        raise LogError(f"Cannot take the mean of {name!r}: it is not one number.") from error
