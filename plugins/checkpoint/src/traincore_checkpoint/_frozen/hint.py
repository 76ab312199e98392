"""Telling a run that copies a mostly frozen state at each save about the option `frozen`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

import traincore
from traincore import TensorParts
from traincore_checkpoint._compat import local_tensor
from traincore_checkpoint._frozen.digests import digest_of
from traincore_checkpoint._frozen.selection import modules_and_tensors_in

_LARGE = 50_000_000  # bytes of frozen tensors
_SAMPLED = 64  # tensors, and values of each


class FrozenHint:
    """Make it before the run's first step, and call `give` once the first checkpoint is there."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._samples = _samples(_frozen_tensors(state))

    def give(self, state: Mapping[str, Any], checkpoint_size: int) -> None:
        if checkpoint_size < _LARGE:
            return
        tensors = _frozen_tensors(state)
        # A moving average looks frozen too, but has moved by now.
        samples = _samples(tensors)
        same = [key for key, sample in samples.items() if self._samples.get(key, sample) == sample]
        sampled = sum(tensors[key][1] for key in samples) or 1
        size = (
            sum(size for _, size in tensors.values()) * sum(tensors[k][1] for k in same) / sampled
        )
        if size >= _LARGE and 2 * size > checkpoint_size:
            traincore.warn(
                f"about {size / 1e6:,.0f} MB of each checkpoint's {checkpoint_size / 1e6:,.0f} MB "
                'are frozen weights. The checkpoint option frozen="share" stores them once for the '
                'run, and frozen="skip" takes them from the script instead.'
            )


def _frozen_tensors(state: Mapping[str, Any]) -> dict[int, tuple[torch.Tensor, int]]:
    """For each frozen parameter, by its id: its largest plain tensor here, and all its bytes."""
    found = {}
    for parameter in _frozen_parameters(state):
        local = local_tensor(parameter)
        plain = parts.tensors() if (parts := TensorParts.of(local)) else [local]
        if plain and plain[0].numel():
            shards = parameter.numel() / local.numel()
            found[id(parameter)] = plain[0], int(shards * sum(each.nbytes for each in plain))
    return found


def _frozen_parameters(state: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    for thing in modules_and_tensors_in(state):
        for each in thing.parameters() if isinstance(thing, nn.Module) else [thing]:
            is_frozen = not each.requires_grad and isinstance(each, nn.Parameter)
            if is_frozen and not nn.parameter.is_lazy(each) and each.layout is torch.strided:
                yield each


def _samples(tensors: Mapping[int, tuple[torch.Tensor, int]]) -> dict[int, str]:
    if sum(size for _, size in tensors.values()) < _LARGE:
        return {}
    largest = sorted(tensors, key=lambda key: -tensors[key][1])[:_SAMPLED]
    flat = {key: tensors[key][0].detach().flatten() for key in largest}
    return {key: digest_of(each[:: len(each) // _SAMPLED + 1]) for key, each in flat.items()}
