"""The gradients that are pending at a save: choosing those to store, and putting them back."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from traincore._state.members import Members
from traincore._unsaved.gradient_watch import GradientWatch, has_nonzero

Gradients = dict[str, torch.Tensor | None]
"""By the parameter's name. None stands for zeros: an optimizer skips a parameter that has no
gradient, but not one whose gradient is zero."""


def capture(state: Mapping[str, Any], watch: GradientWatch, step: int) -> Gradients:
    """The gradients that a later step may use. The tensors are the live ones."""
    pending: Gradients = {}
    if not (members := Members(state)).holds_gradients():
        return pending
    fates = watch.fates(step)
    for name, parameter in members.trained_tensors().items():
        gradient = parameter.grad
        if gradient is None or _has_pending_sum(gradient):
            continue
        fate = fates.get(id(parameter), "needed")
        if fate == "set to None":
            continue
        if gradient.layout is not torch.strided:
            pending[name] = gradient.detach() if fate == "needed" else torch.zeros_like(gradient)
        else:
            pending[name] = (
                gradient.detach() if fate == "needed" and has_nonzero(gradient) else None
            )
    return pending


def of_parameters(state: Mapping[str, Any], names: Iterable[str]) -> Gradients:
    """These parameters' gradients, whether or not this rank needs its part of them."""
    tensors = Members(state).trained_tensors()
    held = {name: tensors[name].grad for name in names}
    return {
        name: torch.zeros_like(tensors[name]) if gradient is None else gradient.detach()
        for name, gradient in held.items()
    }


def restore(state: Mapping[str, Any], saved: Mapping[str, torch.Tensor | None]) -> None:
    """Give each parameter a copy of its saved gradient, and the others none."""
    for name, parameter in Members(state).trained_tensors().items():
        gradient, live = saved.get(name), parameter.grad
        if name not in saved or (gradient is not None and gradient.shape != parameter.shape):
            parameter.grad = None
        elif gradient is not None and gradient.layout is not torch.strided:
            parameter.grad = gradient.to(parameter.device, parameter.dtype, copy=True)
        else:
            # A gradient that the script has made stays in place, since it may be a view.
            is_reusable = live is not None and live.layout is torch.strided
            target = live if live is not None and is_reusable else torch.empty_like(parameter)
            with torch.no_grad():
                parameter.grad = target.zero_() if gradient is None else target.copy_(gradient)


def is_sharded(gradient: object) -> bool:
    return hasattr(gradient, "device_mesh")


def _has_pending_sum(gradient: torch.Tensor) -> bool:
    """True for a `DTensor` that no store accepts, because its ranks have yet to add their parts."""
    return any(each.is_partial() for each in getattr(gradient, "placements", ()))
