"""The process's one optimizer pre-step hook, and the choice of the run that a step belongs to.

The hook is global so that it also sees an optimizer that is inside a wrapper, or is not in `state`.
It therefore sees other runs' optimizers too. All runs share one hook, because torch raises if a
hook is added or removed while another thread is calling the hooks.
"""

import threading
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from traincore_monitor._optimizers import OptimizerMetrics, StepArguments, state_name_of


class _Match(IntEnum):
    """How well an optimizer fits a run's `state`, from worst to best."""

    NONE = 0
    UNKNOWN = 1  # the state has no optimizer and no parameter to compare with
    TRAINS_STATE = 2
    IN_STATE = 3


class OptimizerHook:
    """Passes each optimizer step to the `OptimizerMetrics` of the run that it belongs to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handle: RemovableHandle | None = None
        # Each run, with the runs in whose training pass it was entered. The dict is replaced and
        # never changed, because the hook reads it without the lock.
        self._outer_runs: dict[OptimizerMetrics, list[OptimizerMetrics]] = {}

    def add(self, metrics: OptimizerMetrics) -> None:
        with self._lock:
            self._outer_runs = {**self._outer_runs, metrics: self._training()}
            if self._handle is None:
                # The optimizer's step may be compiled, and the hook must not be traced with it.
                hook = torch.compiler.disable(self._before_step)  # type: ignore[no-untyped-call]
                self._handle = register_optimizer_step_pre_hook(hook)

    def remove(self, metrics: OptimizerMetrics) -> None:
        with self._lock:
            self._outer_runs = {k: v for k, v in self._outer_runs.items() if k is not metrics}
            if self._handle is not None and not self._outer_runs:
                self._handle.remove()
                self._handle = None

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> StepArguments | None:
        for metrics in self._outer_runs:
            if metrics.is_wanted and self._owner_of(optimizer) is metrics:
                return metrics.before_step(optimizer, args, kwargs)
        return None

    def _owner_of(self, optimizer: Optimizer) -> OptimizerMetrics | None:
        """Prefer the runs that have it in their state, then the innermost, then the best match."""
        matches = {each: _match(optimizer, each.run.state) for each in self._training()}
        runs = {each for each, match in matches.items() if match is not _Match.NONE}
        runs = {each for each in runs if matches[each] is _Match.IN_STATE} or runs
        runs -= {outer for each in runs for outer in self._outer_runs[each]}
        best = [each for each in runs if matches[each] == max(matches[run] for run in runs)]
        return best[0] if len(best) == 1 else None

    def _training(self) -> list[OptimizerMetrics]:
        """The runs that are in a training pass on this thread."""
        thread = threading.get_ident()
        return [it for it in self._outer_runs if it.thread == thread and it.run.phase == "train"]


def _match(optimizer: Optimizer, state: Mapping[str, Any]) -> _Match:
    if any(hasattr(entry, "param_groups") for entry in state.values()):
        return _Match.NONE if state_name_of(optimizer, state) is None else _Match.IN_STATE
    parameters = {id(entry) for entry in state.values() if _is_parameter(entry)}
    for module in (entry for entry in state.values() if isinstance(entry, nn.Module)):
        parameters.update(map(id, module.parameters()))
    if not parameters:
        return _Match.UNKNOWN
    trained = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
    return _Match.NONE if parameters.isdisjoint(trained) else _Match.TRAINS_STATE


def _is_parameter(entry: object) -> bool:
    return isinstance(entry, Tensor) and entry.requires_grad


OPTIMIZER_HOOK = OptimizerHook()
