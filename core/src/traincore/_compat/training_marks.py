"""The marks that training leaves on tensors and optimizers, and that torch keeps private."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook


def update_count(parameter: torch.Tensor, optimizer_state: Any) -> int:
    """A number that grows with each update of the parameter. Reading it never waits for a device.

    A fused optimizer's write is not counted for the parameter, but it is for its `step` tensor.
    """
    step = optimizer_state.get("step") if isinstance(optimizer_state, dict) else None
    if isinstance(step, int):
        return step
    counted = step if isinstance(step, torch.Tensor) else parameter
    return 0 if counted.is_inference() else counted._version


def updates_since_overflow(scaler: torch.amp.GradScaler) -> float:
    """How many updates in a row it has let through since it last changed its scale."""
    count = getattr(scaler, "_growth_tracker", None)  # None if it is off, or has not been used
    return math.inf if count is None else float(count)


def call_before_accumulation(
    parameter: torch.Tensor, function: Callable[[], None]
) -> Callable[[], None]:
    """Call a function each time before autograd adds to `parameter.grad`. Returns how to stop."""
    hook = unserializable_hook(lambda _: function())  # type: ignore[no-untyped-call]
    handle = parameter.register_hook(hook)  # type: ignore[no-untyped-call]

    def remove() -> None:
        handle.remove()
        if not parameter._backward_hooks:  # or every backward pass would still enter Python
            parameter._backward_hooks = None

    return remove


def has_had_scheduler(optimizer: object) -> bool:
    """Whether one of torch's schedulers, other than `ReduceLROnPlateau`, was made for it."""
    return hasattr(getattr(optimizer, "step", None), "_wrapped_by_lr_sched")
