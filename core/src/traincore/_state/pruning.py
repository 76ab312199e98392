"""Parameters that the run has pruned with `torch.nn.utils.prune`.

Pruning replaces the key `weight` with `weight_orig` and `weight_mask`. A new model must get a mask
in the same place before the saved one can be loaded.
"""

from collections.abc import Iterable, Mapping

import torch
from torch.nn.utils import prune

from traincore._state.modules import Layers


def pruned_keys(
    parameters: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor]
) -> list[str]:
    masked = (key.removesuffix("_mask") for key in buffers if key.endswith("_mask"))
    return [key for key in masked if f"{key}_orig" in parameters]


def add_masks(layers: Layers, keys: Iterable[str]) -> None:
    for key in keys:
        name = key.rpartition(".")[2]
        layer = layers.get(key.removesuffix(name))
        if isinstance(getattr(layer, name, None), torch.nn.Parameter):
            prune.identity(layer, name)  # type: ignore[no-untyped-call]
