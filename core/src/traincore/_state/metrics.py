"""The states of torchmetrics objects, which their `state_dict` leaves out."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from traincore._compat import metrics as compat
from traincore._state.modules import Layers, layers_in
from traincore._state.plain_values import stored_size
from traincore._state.trees import copy_tree


def parts_in(layers: Layers) -> dict[str, nn.Module]:
    """The metrics, collections and trackers among the layers."""
    one_of_each_kind = dict(zip(map(type, layers.values()), layers.values(), strict=True))
    kinds = {kind for kind, layer in one_of_each_kind.items() if compat.is_part(layer)}
    return (
        {prefix: layer for prefix, layer in layers.items() if type(layer) in kinds} if kinds else {}
    )


def capture(parts: Layers) -> dict[str, Any]:
    """Each part's state, or None if it holds what no store accepts."""
    states = {prefix: compat.get_state(part) for prefix, part in parts.items()}
    return {k: state if stored_size(state) < math.inf else None for k, state in states.items()}


def restore(module: nn.Module, saved: Mapping[str, Any]) -> list[str]:
    """Returns the prefixes of the parts that could not be restored."""
    parts, failed = parts_in(layers_in(module)), []
    for prefix, state in copy_tree(dict(saved)).items():
        if prefix not in parts:
            continue
        if state is None or not compat.fits(parts[prefix], state):
            failed.append(prefix)
            continue
        compat.set_state(parts[prefix], state)
        if "length" in state:  # a tracker has made the parts that come next
            parts = parts_in(layers_in(module))
    return failed
