"""Measures learning rates and gradients just before an optimizer's step.

The step's end would be too late, because the loop has cleared the gradients by then.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

import traincore
from traincore_monitor._compat import pending_loss_scale
from traincore_monitor._global_norm import GlobalNorms, Squares, squares_of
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
        self._global_norms: GlobalNorms | None = None
        self._has_warned = False
        self.start_step(numbers=False, histograms=False)

    def join_ranks(self, every: int | None) -> None:
        """Measure over all ranks, if all measure in the same steps. Every rank calls this."""
        if (norms := GlobalNorms(self.run.state)).is_same_everywhere(every or 0):
            self._global_norms = norms

    def start_step(self, *, numbers: bool, histograms: bool) -> None:
        """Say what to measure in the step that begins."""
        self._numbers, self._histograms = numbers, histograms
        self.is_wanted = numbers or histograms
        self._seen: set[str] = set()
        self._measurements: dict[str, Measurement] = {}
        self._squares: dict[str, tuple[Squares, Tensor | int]] = {}

    def end_step(self) -> dict[str, Measurement]:
        """Return what was measured in the step, by name."""
        measurements = self._measurements
        # Here, and not at the update, which a rank may skip or make any number of times.
        if self._numbers and self._global_norms is not None:
            parts = {name: squares for name, (squares, _) in self._squares.items()}
            for name, total in self._global_norms.combine(parts).items():
                measurements[name] = Measurement(total, weight=self._squares[name][1])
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
        if suffix in self._seen or _is_capturing():
            return
        self._seen.add(suffix)
        groups = optimizer.param_groups
        gradients = {id(p): p.grad for g in groups for p in g["params"] if p.grad is not None}
        scale, overflowed = pending_loss_scale(optimizer)
        if self._numbers:
            self._measurements.update(_learning_rates(groups, suffix))
            parameters = list({id(p): p for g in groups for p in g["params"]}.values())
            self._measure_norm(f"grad_norm{suffix}", parameters, scale, (overflowed == 0) * 1)
        if self._histograms:
            for name, parameter in named_tensors(self.run.state, buffers=False):
                if (gradient := gradients.get(id(parameter))) is not None:
                    self._measurements[f"gradients/{name}"] = Measurement(
                        histogram(gradient, scale)
                    )

    def _measure_norm(
        self, name: str, parameters: list[Tensor], scale: Tensor | None, weight: Tensor | int
    ) -> None:
        if self._global_norms is not None:
            if squares := squares_of(parameters, scale):
                self._squares[name] = squares, weight
            return
        gradients = [each.grad for each in parameters if each.grad is not None]
        if self.run.world_size > 1 and any(hasattr(each, "device_mesh") for each in gradients):
            if not self._has_warned:
                traincore.warn(
                    "the norm of sharded gradients is not logged. Turn the monitor on in every "
                    "rank, with the same option 'every'."
                )
            self._has_warned = True
        elif gradients:
            total = norm(gradients)
            total = total if scale is None else total / scale.to(total.device)
            self._measurements[name] = Measurement(total, weight)


def _is_capturing() -> bool:
    """An update that is being captured in a CUDA graph has no values yet."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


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
