"""This rank's part of a `ZeroRedundancyOptimizer`, whose own `state_dict` needs a gather.

The part has the form of an ordinary optimizer's `state_dict`: all the groups, and the state of the
parameters that this rank updates.
"""

import sys
from typing import Any

import torch


def is_zero(thing: object) -> bool:
    """False for a subclass with a `state_dict` of its own, which is then used."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if module is None or not isinstance(thing, kind := module.ZeroRedundancyOptimizer):
        return False
    return type(thing).state_dict is kind.state_dict


def own_parameters(optimizer: Any) -> list[torch.Tensor]:
    """Those that this rank updates."""
    return _parameters(_local(optimizer))


def local_state(optimizer: Any) -> dict[str, Any]:
    own = _local(optimizer).state
    state = {i: own[each] for i, each in enumerate(_parameters(optimizer)) if each in own}
    return torch.optim.Optimizer.state_dict(optimizer) | {"state": state}


def load_local_state(optimizer: Any, saved: dict[str, Any]) -> None:
    local = _local(optimizer)
    indices = {id(each): index for index, each in enumerate(_parameters(optimizer))}
    torch.optim.Optimizer.load_state_dict(optimizer, saved | {"state": {}})
    groups = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [indices[id(each)] for each in own["params"]]}
        for group, own in zip(optimizer.param_groups, local.param_groups, strict=True)
    ]
    own = {index for group in groups for index in group["params"]}
    state = {index: value for index, value in saved["state"].items() if index in own}
    local.load_state_dict({"state": state, "param_groups": groups})


def _local(optimizer: Any) -> torch.optim.Optimizer:
    if not isinstance(local := getattr(optimizer, "optim", None), torch.optim.Optimizer):
        raise TypeError("with overlap_with_ddp=True it has no state to save. Turn that off")
    return local


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
