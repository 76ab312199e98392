"""What the optimizers are given, seen as they step: by a step's end the gradients are gone."""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import traincore
from traincore_monitor._tensors import histogram, named_tensors, norm

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Reading(NamedTuple):
    value: object
    weight: Tensor | int = 1


class Updates:
    def __init__(self, run: traincore.Run) -> None:
        self._run = run
        self._thread = threading.get_ident()
        self._numbers = self._histograms = False
        self._seen: set[str] = set()
        self._readings: dict[str, Reading] = {}
        # The optimizer's step may be compiled.
        untraced = torch.compiler.disable(self._before_update)  # type: ignore[no-untyped-call]
        # The global hook also finds an optimizer that is inside a wrapper, or not in the state.
        self._hook = register_optimizer_step_pre_hook(untraced)

    def watch(self, *, numbers: bool, histograms: bool) -> None:
        """Say what is wanted of the step that begins."""
        self._numbers, self._histograms = numbers, histograms
        self._seen, self._readings = set(), {}

    def take(self) -> dict[str, Reading]:
        readings = self._readings
        self.watch(numbers=False, histograms=False)
        return readings

    def close(self) -> None:
        self._hook.remove()

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Call | None:
        if not (self._numbers or self._histograms) or threading.get_ident() != self._thread:
            return None
        suffix = _suffix_of(optimizer, self._run.state)
        if suffix is None or self._run.phase != "train":
            return None

        def measuring(closure: Callable[[], Any]) -> Callable[[], Any]:
            def call() -> Any:
                loss = closure()
                self._measure(optimizer, suffix)
                return loss

            return call

        # With a closure there are no gradients yet.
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
        # A GradScaler leaves it to a fused optimizer to unscale, and to skip an overflow.
        scale = getattr(optimizer, "grad_scale", None)
        overflowed = getattr(optimizer, "found_inf", 0)
        if self._numbers:
            self._readings.update(_learning_rates(groups, suffix))
        if self._numbers and gradients:
            total = norm(gradients.values())
            total = total if scale is None else total / scale.to(total.device)
            self._readings[f"grad_norm{suffix}"] = Reading(total, weight=(overflowed == 0) * 1)
        if self._histograms:
            for name, parameter in named_tensors(self._run.state, buffers=False):
                if (gradient := gradients.get(id(parameter))) is not None:
                    self._readings[f"gradients/{name}"] = Reading(histogram(gradient, scale))


def _suffix_of(optimizer: Optimizer, state: Mapping[str, Any]) -> str | None:
    """What tells its metrics from other optimizers', or None if it is not one of the run's."""
    groups = {name: it.param_groups for name, it in state.items() if hasattr(it, "param_groups")}
    for name in groups:
        if groups[name] is optimizer.param_groups:
            return f"/{name}" if len(groups) > 1 else ""
    return None if groups else ""


def _learning_rates(groups: list[dict[str, Any]], suffix: str) -> Iterator[tuple[str, Reading]]:
    labels = [str(group.get("name", index)) for index, group in enumerate(groups)]
    if len(set(labels)) < len(labels):
        labels = [str(index) for index in range(len(groups))]
    for label, group in zip(labels, groups, strict=True):
        if (rate := group.get("lr")) is not None:
            name = f"lr{suffix}/{label}" if len(groups) > 1 else f"lr{suffix}"
            # A scheduler changes a tensor in place.
            yield name, Reading(rate.clone() if isinstance(rate, Tensor) else rate)
