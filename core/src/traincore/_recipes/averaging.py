"""An exponential moving average of a model's weights."""

import copy

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from traincore._recipes.models import ddp_wrapper_of, is_sharded, unwrap
from traincore._types.errors import ConfigError


class WeightAverage:
    """Keeps the average in `module`, a copy of the unwrapped model.

    Its `state_dict` therefore loads into the model itself. torch's `AveragedModel` would add a
    prefix to the keys, and a counter.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._source = unwrap(model)[-1]
        self._ddp = ddp_wrapper_of(model)
        self._update_parameters = get_ema_multi_avg_fn(decay)  # type: ignore[no-untyped-call]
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
        averages, weights = zip(*(pair for pair in pairs if _is_floating(pair[0])), strict=True)
        self._update_parameters(averages, weights, None)
        for ours, theirs in zip(self.module.buffers(), self._source.buffers(), strict=True):
            ours.copy_(theirs)

    def for_evaluation(self) -> nn.Module:
        """Return `module`. Under DDP it first gets rank 0's buffers, which are the saved ones."""
        if self._ddp is not None and self._ddp.broadcast_buffers:
            for buffer in self.module.buffers():
                group = self._ddp.process_group
                torch.distributed.broadcast(buffer, group=group, group_src=0)
        return self.module


def _is_floating(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()  # quantized weights are frozen
