"""The layers and tensors inside the entries of a state, by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from traincore._compat.modules import nested_parameters
from traincore._state import modules
from traincore._state.plain_values import SCALAR_TYPES

_DEEPEST_NAME = 3


class EntryView(NamedTuple):
    """An entry's layers and tensors by bare key. A bare tensor is a parameter with the key ""."""

    layers: modules.Layers
    parameters: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]


def view_of(thing: object) -> EntryView:
    if not isinstance(thing, nn.Module):
        return EntryView({}, {"": thing} if isinstance(thing, torch.Tensor) else {}, {})
    layers = modules.layers_in(thing)
    return EntryView(layers, modules.parameters_in(layers), modules.buffers_in(layers))


def named_tensors(
    entries: Mapping[str, Any], views: Mapping[str, EntryView] | None = None
) -> dict[str, torch.Tensor]:
    """All that an optimizer may train, under names such as `model.head.weight`."""
    named: dict[str, torch.Tensor] = {}
    for name, thing in entries.items():
        view = views[name] if views else view_of(thing)
        tensors = _tensors_by_path(thing) if isinstance(thing, dict) else view.parameters
        named |= {f"{name}.{key}" if key else name: tensor for key, tensor in tensors.items()}
    return named


def trainable_in(thing: object, depth: int = 0) -> list[torch.Tensor]:
    """The tensors that `named_tensors` finds in one entry, without the cost of naming them."""
    if isinstance(thing, nn.Module):
        return nested_parameters(thing)
    if not isinstance(thing, dict):
        return [thing] if isinstance(thing, torch.Tensor) else []
    if SCALAR_TYPES.issuperset(map(type, thing.values())):
        return []
    found = [value for value in thing.values() if isinstance(value, torch.Tensor)]
    if depth < _DEEPEST_NAME and len(found) < len(thing):
        inner = (value for value in thing.values() if isinstance(value, dict))
        found += [each for value in inner for each in trainable_in(value, depth + 1)]
    return found


def _tensors_by_path(tree: dict[Any, Any], depth: int = 0) -> dict[str, torch.Tensor]:
    found = {}
    for key, value in () if SCALAR_TYPES.issuperset(map(type, tree.values())) else tree.items():
        if isinstance(value, torch.Tensor):
            found[str(key)] = value
        elif isinstance(value, dict) and depth < _DEEPEST_NAME:
            found |= {f"{key}.{k}": v for k, v in _tensors_by_path(value, depth + 1).items()}
    return found
