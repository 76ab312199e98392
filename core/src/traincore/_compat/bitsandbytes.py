"""Loading the layers of bitsandbytes, which cannot load all that their `state_dict` gives."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from traincore._compat.modules import own_parameters


def load_scales(layers: Mapping[str, nn.Module], saved: Mapping[str, Any]) -> set[str]:
    """Call before `load_state_dict`. Returns the keys that are loaded, and that it would refuse."""
    loaded: set[str] = set()
    for prefix, layer in layers.items():
        weight: Any = dict(own_parameters(layer)).get("weight")
        attributes = getattr(weight, "__dict__", {})
        state: Any = attributes.get("quant_state")
        if hasattr(state, "from_dict"):  # 4 bits
            keys = [f"{prefix}weight.{key}" for key in state.as_dict(packed=True)]
            scales = {key: saved[key].clone() for key in keys if key in saved}
            if scales:
                loaded |= scales.keys()
                # The layer refers to the same object, so it is changed in place.
                vars(state).update(vars(state.from_dict(scales, weight.device)))
        elif attributes.get("SCB", False) is None:  # 8 bits
            # The first forward pass moves the scales to the layer, where loading does not look.
            weight.SCB = getattr(getattr(layer, "state", None), "SCB", None)
    return loaded
