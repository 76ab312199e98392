"""`evaluate`: one pass over a loader, with or without a run."""

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from traincore._metrics.metric_objects import numbers_of
from traincore._recipes.arguments import check_loader, check_run, no_batches
from traincore._recipes.loss import LossFunction, LossRunner
from traincore._recipes.models import Device, Placement, Precision, evaluating
from traincore._run.run import Run
from traincore._types.names import split_name
from traincore._types.records import Media
from traincore._values.means import Means, means_of
from traincore._values.numbers import is_metric_object, resolve_all, take_number, take_weight

# Each run's latest evaluation. `run.metrics` will not do: it also holds older passes' metrics.
_latest_results: WeakKeyDictionary[Run, dict[str, float]] = WeakKeyDictionary()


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
        log = StandaloneLog()
        if not _run_batches(LossRunner(log, loss_fn, metrics, placement), model, loader):
            raise no_batches("loader")
        return log.results()
    check_run(run)
    if run not in _latest_results:  # a hook cannot be removed, so each run gets only one
        _latest_results[run] = {}
        run.on("evaluation_end")(_remember_results)
    evaluate_in(run, name, LossRunner(run, loss_fn, metrics, placement), model, loader)
    return _latest_results[run]


def evaluate_in(run: Run, name: str, runner: LossRunner, model: nn.Module, loader: Any) -> None:
    """Run one evaluation pass of the run over the loader."""
    if not _run_batches(runner, model, run.evaluate(loader, name)):
        raise no_batches(f"The loader of {name!r}")


def _remember_results(run: Run, metrics: Mapping[str, float]) -> None:
    _latest_results[run] = {split_name(name)[1]: value for name, value in metrics.items()}


def _run_batches(runner: LossRunner, model: nn.Module, batches: Iterable[Any]) -> int:
    """Call `loss_fn` on every batch in evaluation mode, and return the number of batches."""
    count = 0
    with evaluating(model):
        for batch in batches:
            runner.compute_loss(model, batch)
            count += 1
    return count


class StandaloneLog:
    """Is logged to when `evaluate` has no run. It keeps a run's weighted means, and drops media."""

    def __init__(self) -> None:
        self.outputs: dict[str, Any] = {}
        self._means = Means()
        self._metrics: dict[str, Any] = {}

    def log(self, values: Mapping[str, object], weight: Any = 1) -> None:
        numbers = {}
        for name, value in values.items():
            if is_metric_object(value):
                self._metrics[name] = value
            elif not isinstance(value, Media):
                numbers[name] = take_number(name, value)
        self._means.extend([(numbers, take_weight(weight))])

    def results(self) -> dict[str, float]:
        results = means_of(self._means.totals())
        for name, metric in self._metrics.items():
            results |= resolve_all(numbers_of(name, metric.compute()))
        for metric in self._metrics.values():  # after all computes: one object may have two names
            metric.reset()
        return results
