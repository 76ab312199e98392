"""An exponential moving average of a model's weights."""

import copy

import torch
from torch import nn

from traincore._recipes.models import distributed_in, is_sharded, layers_of
from traincore._types.errors import ConfigError


class MovingAverage:
    """`module` is a copy of the bare model, so what is saved of it loads into any such model.

    torch's `AveragedModel` would add a prefix and a counter to the keys.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._source = layers_of(model)[-1]
        self._distributed = distributed_in(model)
        self._decay = decay
        if is_sharded(model):
            raise ConfigError(
                "average_decay needs a model that can be copied, but this one is sharded. "
                "Leave it out, or use DistributedDataParallel."
            )
        for name, parameter in self._source.named_parameters():
            if parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16):
                raise ConfigError(
                    f"average_decay needs full-precision weights, but {name} is {parameter.dtype}, "
                    "in which small changes round to nothing. Use precision= in its place."
                )
        self.module = copy.deepcopy(self._source).requires_grad_(False).eval()

    @torch.no_grad()
    def update(self) -> None:
        pairs = zip(self.module.parameters(), self._source.parameters(), strict=True)
        averages, weights = zip(*(pair for pair in pairs if _is_inexact(pair[0])), strict=True)
        torch._foreach_lerp_(averages, weights, 1 - self._decay)
        for ours, theirs in zip(self.module.buffers(), self._source.buffers(), strict=True):
            ours.copy_(theirs)

    def for_evaluation(self) -> nn.Module:
        """Every rank takes the buffers of rank 0, which are the ones that get saved."""
        if self._distributed is not None and self._distributed.broadcast_buffers:
            for buffer in self.module.buffers():
                group = self._distributed.process_group
                torch.distributed.broadcast(buffer, group=group, group_src=0)
        return self.module


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()  # quantized weights are frozen
