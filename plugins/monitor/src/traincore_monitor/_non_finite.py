"""Detects losses and weights that are NaN or infinite, and keeps them out of checkpoints."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import traincore
from traincore_monitor._tensors import is_finite, named_tensors

# Reading a loss from an accelerator waits for the device. So there, losses are read this many at a
# time, and only once this many later steps are queued to keep the device busy.
_LAG = 8


class NonFiniteCheck:
    """Checks each step's losses, and the weights before each save."""

    def __init__(self, run: traincore.Run, losses: Sequence[str], *, stops: bool) -> None:
        """Create it when the first step begins, because by then the state is on its device."""
        self.never_logged = set(losses)
        self._run, self._losses, self._stops = run, losses, stops
        self._lag = _LAG if uses_accelerator(run.state) else 0
        self._unread: deque[tuple[int, Mapping[str, float]]] = deque()
        self._bad_losses: dict[str, str] = {}  # those whose latest value is not finite
        self._is_skipping_saves = self._has_stopped = False
        self._entries: set[str] = set()
        self._non_finite_from_start: set[str] = set()

    def start_step(self) -> None:
        """Exempt the tensors of new entries that are not finite from the start, such as masks."""
        state = self._run.state
        if len(state) > len(self._entries):
            new = {name: thing for name, thing in state.items() if name not in self._entries}
            self._entries.update(new)
            self._non_finite_from_start.update(_not_finite(new))

    def end_step(self, metrics: Mapping[str, float]) -> None:
        self._unread.append((self._run.step, metrics))
        if len(self._unread) >= 2 * self._lag:
            self.read_losses(leave=self._lag)

    def read_losses(self, leave: int = 0) -> None:
        while len(self._unread) > leave:
            step, metrics = self._unread.popleft()
            for name in self._losses:
                if name in metrics:
                    self._check_loss(name, metrics[name], step)

    def check_before_save(self) -> None:
        """Cancel the save if a loss or a weight is bad. An update can spoil only the weights."""
        self.read_losses()
        problem = next(iter(self._bad_losses.values()), None) or self._bad_weights()
        if problem:
            self._run.cancel_checkpoint()
            if not self._is_skipping_saves:
                self._report(problem, "No checkpoint is saved while that lasts.")
        self._is_skipping_saves = problem is not None

    def _check_loss(self, name: str, value: float, step: int) -> None:
        self.never_logged.discard(name)
        if math.isfinite(value):
            self._bad_losses.pop(name, None)
        elif name not in self._bad_losses:
            self._bad_losses[name] = f"{name} became {value} at step {step}"
            self._report(self._bad_losses[name], "Training goes on.")

    def _bad_weights(self) -> str | None:
        names = [
            name for name in _not_finite(self._run.state) if name not in self._non_finite_from_start
        ]
        if not names:
            return None
        others = f" and {len(names) - 1} more are" if names[1:] else " is"
        return f"{names[0]}{others} not finite at step {self._run.step}"

    def _report(self, problem: str, if_going_on: str) -> None:
        if self._has_stopped:
            return
        if self._stops:
            self._has_stopped = True
            self._run.request_stop(problem, save=False)
        consequence = "The run stops, and saves nothing more." if self._stops else if_going_on
        self._run.alert(f"{problem}. {consequence}")


def uses_accelerator(state: Mapping[str, Any]) -> bool:
    is_elsewhere = any(not tensor.is_cpu for _, tensor in named_tensors(state, buffers=False))
    return is_elsewhere or torch.cuda.is_initialized()  # type: ignore[no-untyped-call]


def _not_finite(state: Mapping[str, Any]) -> list[str]:
    return [name for name, tensor in named_tensors(state, buffers=True) if not is_finite(tensor)]
