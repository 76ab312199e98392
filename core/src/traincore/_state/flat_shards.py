"""The state of a model under `FullyShardedDataParallel`, as this rank's ranges of its tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from traincore._compat import fsdp1
from traincore._compat.fsdp1 import Slice, plain_name
from traincore._compat.modules import with_versions

Units = Mapping[str, nn.Module]
"""FSDP's wrappers in a model, by their prefixes."""


def local_state(module: nn.Module, units: Units) -> dict[str, Any]:
    """The `state_dict` under the bare model's keys, with views of this rank's elements."""
    state = {plain_name(key): value for key, value in _as_held(module, units).items()}
    for prefix, unit in units.items():
        state.pop(plain_name(prefix) + fsdp1.FLAT_PARAMETER, None)
        state |= {plain_name(prefix + key): view for key, view, _ in fsdp1.local_parameters(unit)}
    return state


def load_local_state(module: nn.Module, units: Units, saved: Mapping[str, Any]) -> None:
    """Load what `local_state` gave."""
    live, copied = _as_held(module, units), set()
    with torch.no_grad():
        for prefix, unit in units.items():
            fsdp1.free_gathered(unit)
            copied.add(plain_name(prefix) + fsdp1.FLAT_PARAMETER)
            for key, view, _ in fsdp1.local_parameters(unit):
                view.copy_(saved[plain_name(prefix + key)])
                copied.add(plain_name(prefix + key))
    rest = ((k, live[k] if plain_name(k) in copied else saved[plain_name(k)]) for k in live)
    with fsdp1.without_gathering(list(units.values())):
        module.load_state_dict(with_versions(rest, live))


def slices_of(module: nn.Module) -> dict[str, Slice]:
    """This rank's range of each parameter, by its key in `local_state` or its plain name."""
    slices: dict[str, Slice] = {}
    for prefix, unit in fsdp1.units_in(module).items():
        slices |= {plain_name(prefix + key): held for key, _, held in fsdp1.local_parameters(unit)}
        if held := fsdp1.flat_slice(unit):
            slices[plain_name(prefix) + fsdp1.FLAT_PARAMETER] = held
    return slices


def _as_held(module: nn.Module, units: Units) -> dict[str, Any]:
    with fsdp1.without_gathering(list(units.values())):
        return module.state_dict()
