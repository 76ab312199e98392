"""A module's layers, tensors and state under their bare keys, whichever wrappers it is in."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from traincore._compat import bitsandbytes, fsdp1
from traincore._compat import modules as compat
from traincore._state import flat_shards

Layers = Mapping[str, nn.Module]
"""Modules by the prefix of their bare keys, such as `""` and `"blocks.0."`."""


def layers_in(module: nn.Module) -> dict[str, nn.Module]:
    """The module and all that is nested in it, less the wrappers."""
    return {bare: each for _, bare, each, wraps in _walk(module) if wraps is None}


def parameters_in(layers: Layers) -> dict[str, torch.Tensor]:
    return {
        prefix + name: parameter
        for prefix, layer in layers.items()
        for name, parameter in compat.own_parameters(layer)
        if parameter is not None
    }


def buffers_in(layers: Layers) -> dict[str, torch.Tensor]:
    return {
        prefix + name: buffer
        for prefix, layer in layers.items()
        for name, buffer in compat.own_buffers(layer)
        if buffer is not None
    }


def bare_state(module: nn.Module) -> dict[str, Any]:
    if units := fsdp1.units_in(module):
        return flat_shards.local_state(module, units)
    state = module.state_dict()
    return dict(zip(_bare_keys(module, state), state.values(), strict=True))


def bare_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return dict(zip(_bare_keys(module, parameters), parameters.values(), strict=True))


def misfits(module: nn.Module, saved: object, live: Mapping[str, Any] | None = None) -> list[str]:
    """What keeps the saved state from loading into the module, whose own state is `live`."""
    if not isinstance(saved, Mapping):
        return ["the checkpoint holds no module's state here"]
    live = bare_state(module) if live is None else live
    problems = [f"{key} is missing from the checkpoint" for key in live if key not in saved]
    problems += [f"{key} is only in the checkpoint" for key in saved if key not in live]
    # Buffers are left to load_state_dict: some modules resize theirs as they load.
    ranges = {key: live[key] for key in flat_shards.slices_of(module) if key in live}
    for key, parameter in (parameters_in(layers_in(module)) | ranges).items():
        stored = saved.get(key)
        if not isinstance(stored, torch.Tensor) or is_lazy(parameter):
            continue
        if stored.shape != parameter.shape:
            problems.append(
                f"{key} has shape {tuple(parameter.shape)}, "
                f"but {tuple(stored.shape)} in the checkpoint"
            )
    return problems


def load_bare_state(module: nn.Module, saved: Mapping[str, Any]) -> None:
    if units := fsdp1.units_in(module):
        flat_shards.load_local_state(module, units, saved)
        return
    live = module.state_dict()
    loaded = bitsandbytes.load_scales(layers_in(module), saved)
    keys = zip(live, _bare_keys(module, live), strict=True)
    items = ((key, saved[bare]) for key, bare in keys if bare not in loaded)
    module.load_state_dict(compat.with_versions(items, live))


def in_eval_mode(layers: Layers) -> list[str]:
    return [prefix for prefix, layer in layers.items() if not layer.training]


def set_modes(module: nn.Module, eval_prefixes: list[str]) -> None:
    prefixes = set(eval_prefixes)
    # Backwards, because a shared layer may have been saved under its first name alone.
    for _, bare, each, _ in reversed(_walk(module)):
        if each.training == (bare in prefixes):
            each.training = bare not in prefixes


def _walk(module: nn.Module) -> list[tuple[str, str, nn.Module, str | None]]:
    """Each module after its parent: its prefix, its bare prefix, itself, and what it wraps."""
    found: list[tuple[str, str, nn.Module, str | None]] = []
    _visit("", "", module, found)
    return found


def _visit(prefix: str, bare: str, module: nn.Module, found: list[Any]) -> None:
    # An inner function that called itself would be a reference cycle, which held the model.
    wraps = compat.wrapped_name(module)
    found.append((prefix, bare, module, wraps))
    for name, child in compat.children(module):
        if child is not None:
            _visit(f"{prefix}{name}.", bare if name == wraps else f"{bare}{name}.", child, found)


def _bare_keys(module: nn.Module, keys: Iterable[str]) -> list[str]:
    bare = list(keys)
    if not compat.may_name_wrapper(bare):
        return bare
    for prefix, _, _, wraps in reversed(_walk(module)):  # the innermost wrapper first
        if wraps:
            inner = f"{prefix}{wraps}."
            bare = [prefix + k.removeprefix(inner) if k.startswith(inner) else k for k in bare]
    return bare
