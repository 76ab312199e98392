"""The insides of `nn.Module`: wrappers, a layer's own tensors and attributes, and versions."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from traincore._compat import fsdp1

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
COMPILED = "_orig_mod"  # recognises torch.compile's wrapper without importing it
_ANY_MODE = {"training": None}
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


def wrapped_name(module: nn.Module) -> str | None:
    """For a data-parallel or compiled wrapper, the name of the child that it wraps."""
    if isinstance(module, _PARALLEL):
        return "module"
    return COMPILED if COMPILED in module._modules else None


def children(module: nn.Module) -> Collection[tuple[str, nn.Module | None]]:
    """Like `named_children`, but faster, and a shared child comes under each of its names."""
    return module._modules.items()


def nested_parameters(module: nn.Module) -> list[torch.Tensor]:
    """Like `parameters()`, but it makes no names and repeats tied ones, which is much faster."""
    layers, seen = list[Any]([module]), {id(module), id(None)}
    found: list[torch.Tensor | None] = []
    for layer in layers:
        found += layer._parameters.values()
        for child in layer._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                layers.append(child)
    return [each for each in found if each is not None]


def may_name_wrapper(keys: Iterable[str]) -> bool:
    """False if no key passes through a wrapper. That is much quicker than to look for one."""
    text = " ".join(keys)
    return "module." in text or COMPILED in text


def own_parameters(module: nn.Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    return module._parameters.items()


def own_buffers(module: nn.Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    return module._buffers.items()


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds outside its `state_dict`: attributes and non-persistent buffers."""
    if fsdp1.WRAPPED in module._modules:  # its attributes are not state
        return {}
    found = {
        name: value
        for name, value in vars(module).items()
        if name not in _TORCHS_ATTRIBUTES and not fsdp1.is_gathered_view(value)
    }
    for name in module._non_persistent_buffers_set:
        if name in module._buffers:
            found[name] = module._buffers[name]
    return found


def attribute_objects(module: nn.Module) -> tuple[Any, ...]:
    """A quick look: while it gives the same objects, no attribute was set and no child added."""
    counts = len(module._modules), len(module._non_persistent_buffers_set)
    return (*(vars(module) | _ANY_MODE).values(), *counts)


def has_unsaved_buffers(module: nn.Module) -> bool:
    return bool(module._non_persistent_buffers_set)


def is_buffer(module: nn.Module, name: str) -> bool:
    return name in module._buffers


def set_attribute(module: nn.Module, name: str, value: Any, *, as_buffer: bool) -> None:
    """Set what `own_attributes` gives, without running a setter of the user's."""
    if name in module._parameters or name in module._modules:
        return
    if name in module._buffers:
        module._buffers[name] = value
    elif as_buffer and not hasattr(module, name):
        module.register_buffer(name, value, persistent=False)
    else:
        vars(module)[name] = value


def with_versions(state: Iterable[tuple[str, Any]], live: Mapping[str, Any]) -> dict[str, Any]:
    """A `state_dict` with the layer versions of `live`. Without them, layers assume old formats."""
    result: Any = OrderedDict(state)
    result._metadata = getattr(live, "_metadata", None)
    versioned: dict[str, Any] = result
    return versioned


def write_count(tensor: torch.Tensor) -> int:
    """A number that grows with each change in place, except those made through `.data`."""
    return 0 if tensor.is_inference() else tensor._version
