"""Learning which gradients the script throws away unused, by watching a few of its steps.

Many loops hold a used gradient between steps, and clear it before the next backward pass. Only the
next step can show that, so a save relies on what earlier steps did. Whatever was not seen to be
thrown away is taken to be needed.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch

from traincore._compat.training_marks import (
    call_before_accumulation,
    update_count,
    updates_since_overflow,
)
from traincore._state.members import Members, parameters_of

Fate = Literal["needed", "set to None", "zeroed"]
_STEPS_PER_OVERFLOW = 100  # a `GradScaler` skips far fewer updates than one in this many


@dataclass
class _History:
    """What the watched steps did with one parameter's gradient."""

    parameter: torch.Tensor
    fate: Fate | None = None
    updates_per_step: int = 0
    """By how much one update raises the count, or 0 if no update was seen."""
    counted: tuple[int, int] = (0, 0)
    """The step before the latest watched one, and the update count at its end."""
    are_zero: list[torch.Tensor] = field(default_factory=list)
    """Answers that are still on the device. The gradient is needed unless all are true."""


class _HeldGradient:
    """Follows a gradient that was held at the end of one step, through the next step."""

    def __init__(self, parameter: torch.Tensor, count: Callable[[], int]) -> None:
        self.was_set_to_none = False
        self.was_nonzero: torch.Tensor | None = None
        self._parameter = parameter
        self._count, self._first_count = count, count()
        self._has_backward = False
        self._is_sharded = hasattr(parameter, "device_mesh")  # its hooks would never be called
        self._sharded_gradient = parameter.grad if self._is_sharded else None
        can_hook = parameter.requires_grad and not self._is_sharded
        self._unhook = call_before_accumulation(parameter, self._look) if can_hook else None

    def end(self) -> None:
        if self._unhook is not None:
            self._unhook()
        gradient = self._parameter.grad
        if self._is_sharded and gradient is not None:
            self.was_set_to_none = gradient is not self._sharded_gradient
        elif gradient is None and not self._has_backward:
            self.was_set_to_none = self._count() == self._first_count

    def _look(self) -> None:
        self._has_backward = True
        gradient = self._parameter.grad
        if self.was_set_to_none or self._count() != self._first_count:
            return
        if gradient is None:
            self.was_set_to_none = True
        else:
            nonzero = has_nonzero(gradient)
            self.was_nonzero = nonzero if self.was_nonzero is None else nonzero & self.was_nonzero


class GradientWatch:
    """Call `end_step` after some consecutive steps, and `pause` after the last of them."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._histories: dict[int, _History] = {}
        self._optimizer_of: dict[int, Any] = {}
        self._held: dict[int, _HeldGradient] = {}
        self._previous: tuple[int, dict[int, int]] | None = None

    def end_step(self, step: int) -> bool:
        """Returns whether any gradient is held, without which there is nothing to watch."""
        if self._previous is None:
            if not (members := Members(self._state)).holds_gradients():
                return False
            self._find_parameters(members)
        for key, held in self._held.items():
            held.end()
            self._note(self._histories[key], held)
        counts = {key: self._count(each.parameter) for key, each in self._histories.items()}
        if self._previous is not None:
            for key, before in self._previous[1].items():
                history, rise = self._histories[key], counts[key] - before
                history.counted = self._previous[0], before
                if rise > 0:
                    history.updates_per_step = min(rise, history.updates_per_step or rise)
        self._previous = step, counts
        self._held = {
            key: _HeldGradient(each.parameter, partial(self._count, each.parameter))
            for key, each in self._histories.items()
            if each.parameter.grad is not None and each.fate != "needed"
        }
        return bool(self._held)

    def has_seen_update(self) -> bool:
        return any(each.updates_per_step for each in self._histories.values())

    def pause(self) -> None:
        """Remove every hook."""
        for held in self._held.values():
            held.end()
        self._held, self._previous = {}, None

    def fates(self, step: int) -> dict[int, Fate]:
        """By the parameter's id, what the step after this one is expected to do with a gradient."""
        scalers = (each for each in self._state.values() if isinstance(each, torch.amp.GradScaler))
        unskipped = min(map(updates_since_overflow, scalers), default=math.inf)
        return {key: self._fate(each, step, unskipped) for key, each in self._histories.items()}

    def _fate(self, history: _History, step: int, unskipped: float) -> Fate:
        if not all(history.are_zero):
            history.fate = "needed"
        history.are_zero.clear()
        if history.fate is None or not history.updates_per_step:
            return "needed"
        # Fewer updates than steps show that the script has begun to accumulate since the watch.
        steps = step - history.counted[0]
        updates = (self._count(history.parameter) - history.counted[1]) / history.updates_per_step
        if unskipped < updates:  # a `GradScaler` has skipped some
            steps -= 1 + steps // _STEPS_PER_OVERFLOW
        return history.fate if updates >= steps else "needed"

    def _find_parameters(self, members: Members) -> None:
        known, tensors = self._histories, (each for each in members.tensors() if each.is_leaf)
        self._histories = {id(each): known.get(id(each)) or _History(each) for each in tensors}
        self._optimizer_of = {
            id(p): o for o in members.optimizers.values() for p in parameters_of(o)
        }

    def _count(self, parameter: torch.Tensor) -> int:
        states = getattr(self._optimizer_of.get(id(parameter)), "state", None)
        return update_count(parameter, states.get(parameter) if isinstance(states, dict) else None)

    @staticmethod
    def _note(history: _History, held: _HeldGradient) -> None:
        if history.fate == "needed":
            return
        if held.was_set_to_none:
            history.fate = history.fate or "set to None"
        elif held.was_nonzero is not None:
            history.fate = "zeroed"
            history.are_zero.append(~held.was_nonzero)
        else:
            history.fate = "needed"


def has_nonzero(gradient: Any) -> torch.Tensor:
    """The answer stays on the gradient's device. For a sharded one it is about this rank's part."""
    local = gradient.detach()
    local = local.to_local() if hasattr(local, "to_local") else local
    if local.layout is not torch.strided:
        local = (local.coalesce() if local.is_sparse else local).values()
    answer: torch.Tensor = local.any()
    return answer
