"""Calls the user's `loss_fn` on a batch, and logs what it returns."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from traincore._compat.nn import is_loss_module
from traincore._recipes.arguments import check_kind
from traincore._recipes.batches import batch_sizes
from traincore._recipes.models import Placement
from traincore._types.errors import ConfigError
from traincore._utils.messages import warn
from traincore._values.numbers import is_metric_object

LossFunction = Callable[[Any, Any], torch.Tensor | Mapping[str, Any]]

_OUTPUTS = ("preds", "target")  # torchmetrics' names for the arguments of `update`


class LogTarget(Protocol):
    """The part of a `Run` that a `LossRunner` needs."""

    outputs: dict[str, Any]

    def log(self, values: Mapping[str, object], weight: Any = 1) -> None: ...


class LossRunner:
    """Calls `loss_fn`, updates the metrics and logs the results.

    It has its own copies of the metrics, so an evaluation inside a training pass does not mix
    its batches into the training metrics.
    """

    def __init__(
        self,
        run: LogTarget,
        loss_fn: LossFunction,
        metrics: Mapping[str, Any] | None,
        placement: Placement,
    ) -> None:
        check_kind("loss_fn", loss_fn, Callable, "a function of the model and a batch")
        if is_loss_module(loss_fn):
            raise ConfigError(
                f"loss_fn is a {type(loss_fn).__name__}, but it is called with the model and a "
                "batch. Wrap it, as in lambda model, batch: criterion(model(batch[0]), batch[1])."
            )
        self._run = run
        self._loss_fn = loss_fn
        self._metrics = _fresh_copies(metrics, placement.device)
        self._placement = placement
        self._has_warned = False

    def compute_loss(self, model: nn.Module, batch: Any) -> Any:
        """Log the batch's values, and return its loss, or None if `loss_fn` returned none."""
        batch = self._placement.move(batch)
        sizes = list(batch_sizes(batch))  # first, because `loss_fn` may change the batch
        with self._placement.autocast():
            result = self._loss_fn(model, batch)
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if "loss" in values:
            _check_scalar(values["loss"])
        outputs = {name: _detached(values.pop(name)) for name in _OUTPUTS if name in values}
        self._run.outputs.update(outputs)
        weight = values.pop("weight") if "weight" in values else self._batch_size(sizes)
        self._update_metrics(outputs, values)
        self._run.log(values | self._metrics, weight)
        return values.get("loss")

    def _update_metrics(self, outputs: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        for name, metric in self._metrics.items():
            if name in values:
                raise ConfigError(f"{name!r} is in metrics and in loss_fn's result. Rename one.")
            if "preds" not in outputs:
                raise ConfigError(
                    f"The metric {name!r} has nothing to measure. Have loss_fn return "
                    '{"loss": loss, "preds": logits, "target": labels}.'
                )
            metric.update(*map(_at_full_precision, outputs.values()))

    def _batch_size(self, sizes: list[int]) -> int:
        if len(set(sizes)) != 1 and not self._has_warned:
            self._has_warned = True
            found = f"parts of sizes {sorted(set(sizes))}" if sizes else "no tensor"
            warn(
                f"a batch holds {found}, so means may be weighted wrongly. "
                'Have loss_fn return the number of samples as "weight".'
            )
        return sizes[0] if sizes else 1


def _fresh_copies(metrics: Any, device: torch.device) -> dict[str, Any]:
    if metrics is None:
        return {}
    if not hasattr(metrics, "items"):  # a MetricCollection has `items`, but is not a Mapping
        check_kind("metrics", metrics, Mapping, "a mapping of names to torchmetrics metrics")
    copies = {}
    for name, metric in metrics.items():
        if isinstance(metric, type) or not is_metric_object(metric):
            raise ConfigError(
                f"metrics[{name!r}] is {metric!r}, which is no metric. Pass an object with update, "
                "compute and reset, such as torchmetrics.MeanAbsoluteError()."
            )
        copies[name] = copy.deepcopy(metric)
        copies[name].reset()
        if isinstance(metric, nn.Module):
            copies[name].to(device)
    return copies


def _check_scalar(loss: Any) -> None:
    if isinstance(loss, torch.Tensor) and loss.numel() != 1:
        raise ConfigError(
            f"loss_fn returned a loss of shape {tuple(loss.shape)}. "
            "Reduce it to a scalar, as with .mean()."
        )
    if loss is None or isinstance(loss, tuple | list):
        raise ConfigError(
            f"loss_fn returned {'None' if loss is None else f'a {type(loss).__name__}'} as the "
            'loss. Return a scalar, or a mapping such as {"loss": loss, "preds": logits}.'
        )


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _at_full_precision(value: Any) -> Any:
    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value
