"""From a loss to new weights: scaling, gradient sync, clipping and the optimizer's step."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from traincore._recipes.keeping import keep
from traincore._recipes.models import Placement, distributed_in
from traincore._run.run import Run
from traincore._types.errors import ConfigError


class Updater:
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
        self._distributed = distributed_in(model)
        is_fp16 = placement.dtype is torch.float16
        self._scaler = torch.amp.GradScaler(placement.device.type, enabled=is_fp16)
        if set(model.parameters()).isdisjoint(self._parameters()):
            raise ConfigError(
                "The optimizer holds none of the model's parameters. Build it from this model's, "
                "after any move that replaces them."
            )
        keep(run, "optimizer", optimizer)
        if is_fp16:
            keep(run, "scaler", self._scaler)
        _follow_parameters(optimizer)
        optimizer.zero_grad()

    def accumulating(self) -> AbstractContextManager[Any]:
        """Spans a forward and a backward pass. Ranks share gradients on a group's last only."""
        if self._distributed is None or self._run.should_step:
            return nullcontext()
        return self._distributed.no_sync()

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


def _follow_parameters(optimizer: Optimizer) -> None:
    """Move state that was restored before the model moved. Loading is how torch places it."""
    is_left_behind = (
        isinstance(value, torch.Tensor) and key != "step" and value.device != parameter.device
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, torch.Tensor)
        for key, value in state.items()
    )
    if any(is_left_behind):
        optimizer.load_state_dict(optimizer.state_dict())
