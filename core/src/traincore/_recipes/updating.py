"""The weight update of `fit`: loss scaling, gradient sync, clipping and the optimizer's step."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from traincore._recipes.models import Placement, ddp_wrapper_of
from traincore._recipes.run_state import add_to_state
from traincore._run.run import Run
from traincore._types.errors import ConfigError


class WeightUpdater:
    """Runs the backward pass of each batch, and the optimizer's step after each group of them."""

    def __init__(
        self,
        run: Run,
        model: nn.Module,
        optimizer: Optimizer,
        placement: Placement,
        clip_norm: float | None,
    ) -> None:
        self._run = run
        self._optimizer = optimizer
        self._clip_norm = clip_norm
        self._ddp = ddp_wrapper_of(model)
        is_fp16 = placement.dtype is torch.float16
        self._scaler = torch.amp.GradScaler(placement.device.type, enabled=is_fp16)
        if set(model.parameters()).isdisjoint(self._parameters()):
            raise ConfigError(
                "The optimizer holds none of the model's parameters. Build it from this model's, "
                "after any move that replaces them."
            )
        add_to_state(run, "optimizer", optimizer)
        if is_fp16:
            add_to_state(run, "scaler", self._scaler)
        _move_state_to_parameters(optimizer)
        optimizer.zero_grad()

    def accumulating(self) -> AbstractContextManager[Any]:
        """Wrap a forward and backward pass, so that DDP syncs only on a step's last batch."""
        if self._ddp is None or self._run.should_step:
            return nullcontext()
        return self._ddp.no_sync()

    def backward(self, loss: object) -> None:
        if loss is None:
            raise ConfigError('loss_fn returned a mapping with no "loss". Training needs one.')
        if not isinstance(loss, torch.Tensor) or not loss.requires_grad:
            raise ConfigError(
                "loss_fn returned a loss that has no gradient. Return the tensor itself, "
                "without .item() or .detach(), and check that some parameters require gradients."
            )
        torch.autograd.backward(self._scaler.scale(loss / self._run.group_size))

    def step(self) -> None:
        if self._clip_norm is not None:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._parameters(), self._clip_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()

    def _parameters(self) -> list[torch.Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]


def _move_state_to_parameters(optimizer: Optimizer) -> None:
    """Move optimizer state that was restored before the model went to its device.

    `load_state_dict` puts each tensor on its parameter's device.
    """
    is_misplaced = (
        isinstance(value, torch.Tensor) and key != "step" and value.device != parameter.device
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, torch.Tensor)
        for key, value in state.items()
    )
    if any(is_misplaced):
        optimizer.load_state_dict(optimizer.state_dict())
