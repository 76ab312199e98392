"""A module's state under its bare keys, whichever wrappers it is in."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def bare_state(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict()
    return dict(zip(_bare_names(module, state), state.values(), strict=True))


def bare_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return dict(zip(_bare_names(module, parameters), parameters.values(), strict=True))


def misfits(module: nn.Module, saved: object) -> list[str]:
    """What keeps the saved state from loading into the module."""
    if not isinstance(saved, Mapping):
        return ["the checkpoint holds no module's state here"]
    live = bare_state(module)
    problems = [f"{key} is missing from the checkpoint" for key in live if key not in saved]
    problems += [f"{key} is only in the checkpoint" for key in saved if key not in live]
    # Buffers are left to load_state_dict: some modules resize theirs as they load.
    for key, parameter in bare_parameters(module).items():
        stored = saved.get(key)
        is_lazy = isinstance(parameter, nn.UninitializedParameter)
        if isinstance(stored, torch.Tensor) and not is_lazy and stored.shape != parameter.shape:
            problems.append(
                f"{key} has shape {tuple(parameter.shape)}, "
                f"but {tuple(stored.shape)} in the checkpoint"
            )
    return problems


def load_bare_state(module: nn.Module, saved: Mapping[str, Any]) -> None:
    live = module.state_dict()
    state: Any = OrderedDict(zip(live, (saved[k] for k in _bare_names(module, live)), strict=True))
    state._metadata = getattr(live, "_metadata", None)  # without it, layers assume old formats
    module.load_state_dict(state)


def modules_in_eval_mode(module: nn.Module) -> list[str]:
    return [name for name, each in _bare_modules(module) if not each.training]


def set_modes(module: nn.Module, in_eval_mode: list[str]) -> None:
    names = set(in_eval_mode)
    for name, each in _bare_modules(module):
        each.training = name not in names


def learning(module: nn.Module, unless: Mapping[str, bool]) -> dict[str, bool]:
    """Each parameter's `requires_grad`, where it is not as in `unless`."""
    flags = ((name, each.requires_grad) for name, each in bare_parameters(module).items())
    return {name: flag for name, flag in flags if unless.get(name) is not flag}


def set_learning(module: nn.Module, flags: Mapping[str, bool]) -> None:
    for name, parameter in bare_parameters(module).items():
        if name in flags:
            parameter.requires_grad_(flags[name])


def _bare_modules(module: nn.Module) -> list[tuple[str, nn.Module]]:
    named = {f"{name}." if name else "": each for name, each in module.named_modules()}
    return list(zip(_bare_names(module, named), named.values(), strict=True))


def _bare_names(module: nn.Module, keys: Mapping[str, Any]) -> list[str]:
    wrappings = []
    for name, each in module.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if isinstance(each, _WRAPPERS):
            wrappings.append((f"{prefix}module.", prefix))
        elif "_orig_mod" in each._modules:  # torch.compile, recognised without importing it
            wrappings.append((f"{prefix}_orig_mod.", prefix))
    names = list(keys)
    for wrapped, bare in reversed(wrappings):  # the innermost first
        names = [bare + n.removeprefix(wrapped) if n.startswith(wrapped) else n for n in names]
    return names
