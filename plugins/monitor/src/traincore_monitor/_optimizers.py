"""Measures learning rates and gradients just before an optimizer's step.

The step's end would be too late, because the loop has cleared the gradients by then.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

import traincore
from traincore_monitor._compat import pending_loss_scale
from traincore_monitor._tensors import histogram, named_tensors, norm

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


class Measurement(NamedTuple):
    """A value to log, and its weight in the epoch's mean."""

    value: object
    weight: Tensor | int = 1


class OptimizerMetrics:
    """Measures the optimizers of one run in the steps that ask for it."""

    def __init__(self, run: traincore.Run) -> None:
        self.run = run
        self.thread = threading.get_ident()
        self.start_step(numbers=False, histograms=False)

    def start_step(self, *, numbers: bool, histograms: bool) -> None:
        """Say what to measure in the step that begins."""
        self._numbers, self._histograms = numbers, histograms
        self.is_wanted = numbers or histograms
        self._seen: set[str] = set()
        self._measurements: dict[str, Measurement] = {}

    def end_step(self) -> dict[str, Measurement]:
        """Return what was measured in the step, by name."""
        measurements = self._measurements
        self.start_step(numbers=False, histograms=False)
        return measurements

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> StepArguments | None:
        """Measure one of this run's optimizers, or return a closure that will."""
        suffix = _suffix_of(optimizer, self.run.state)

        def measuring(closure: Callable[[], Any]) -> Callable[[], Any]:
            def call() -> Any:
                loss = closure()
                self._measure(optimizer, suffix)
                return loss

            return call

        # A closure computes the gradients, so they are measured after its first call.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": measuring(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], measuring(args[1]), *args[2:]), kwargs
        self._measure(optimizer, suffix)
        return None

    def _measure(self, optimizer: Optimizer, suffix: str) -> None:
        if suffix in self._seen:
            return
        self._seen.add(suffix)
        groups = optimizer.param_groups
        gradients = {id(p): p.grad for g in groups for p in g["params"] if p.grad is not None}
        scale, overflowed = pending_loss_scale(optimizer)
        if self._numbers:
            self._measurements.update(_learning_rates(groups, suffix))
        if self._numbers and gradients:
            total = norm(gradients.values())
            total = total if scale is None else total / scale.to(total.device)
            self._measurements[f"grad_norm{suffix}"] = Measurement(
                total, weight=(overflowed == 0) * 1
            )
        if self._histograms:
            for name, parameter in named_tensors(self.run.state, buffers=False):
                if (gradient := gradients.get(id(parameter))) is not None:
                    self._measurements[f"gradients/{name}"] = Measurement(
                        histogram(gradient, scale)
                    )


def state_name_of(optimizer: Optimizer, state: Mapping[str, Any]) -> str | None:
    """The name of the state's entry that is this optimizer, or a wrapper around it."""
    groups = optimizer.param_groups
    return next((n for n, it in state.items() if getattr(it, "param_groups", None) is groups), None)


def _suffix_of(optimizer: Optimizer, state: Mapping[str, Any]) -> str:
    """The end of its metrics' names: its name if the state has several optimizers."""
    count = sum(hasattr(entry, "param_groups") for entry in state.values())
    return f"/{state_name_of(optimizer, state)}" if count > 1 else ""


def _learning_rates(groups: list[dict[str, Any]], suffix: str) -> Iterator[tuple[str, Measurement]]:
    labels = [str(group.get("name", index)) for index, group in enumerate(groups)]
    if len(set(labels)) < len(labels):
        labels = [str(index) for index in range(len(groups))]
    for label, group in zip(labels, groups, strict=True):
        if (rate := group.get("lr")) is not None:
            name = f"lr{suffix}/{label}" if len(groups) > 1 else f"lr{suffix}"
            # A tensor is cloned, because a scheduler changes it in place.
            yield name, Measurement(rate.clone() if isinstance(rate, Tensor) else rate)
