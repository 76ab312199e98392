"""Loading an optimizer, and repairing what torch's `load_state_dict` changes on the way."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from traincore._compat.optimizers import mark_stepped
from traincore._state import zero


def is_optimizer(thing: object) -> bool:
    """Whether it is one of torch's, or a wrapper that has its groups."""
    if isinstance(thing, torch.optim.Optimizer):
        return True
    groups = None if isinstance(thing, nn.Module) else getattr(thing, "param_groups", None)
    if not isinstance(groups, list) or not groups:
        return False
    return all(isinstance(each, dict) and isinstance(each.get("params"), list) for each in groups)


def wrapping_chain(optimizer: Any) -> list[Any]:
    """The optimizer and those that it wraps, outermost first."""
    chain = [optimizer]
    for outer in chain:
        held = getattr(outer, "__dict__", {}).values()
        inner = (each for each in held if issubclass(type(each), torch.optim.Optimizer))
        chain += [each for each in inner if all(each is not known for known in chain)]
    return chain


def parameter_dtypes(optimizer: Any) -> str | list[str]:
    """Each parameter's dtype, or just one if they all have the same."""
    dtypes = [parameter.dtype for parameter in _parameters(optimizer)]
    names = {dtype: str(dtype) for dtype in set(dtypes)}
    return str(dtypes[0]) if len(names) == 1 else [names[dtype] for dtype in dtypes]


def free_state(optimizer: Any, saved: Any) -> None:
    """Drop the state that loading `saved` would replace, so that memory never holds both."""
    inner = wrapping_chain(optimizer)[-1]
    replaces = type(inner).load_state_dict is torch.optim.Optimizer.load_state_dict
    if replaces and getattr(optimizer, "state", None) is inner.state and _saved_states(saved):
        inner.state = defaultdict(dict)


def load(optimizer: Any, saved: Any, dtypes: str | list[str] | None) -> None:
    """The optimizer keeps the tensors in `saved`. `dtypes` is as `parameter_dtypes` gave it."""
    before = [dict(group) for group in optimizer.param_groups]
    per_parameter = _saved_states(saved) if dtypes else []  # first, as loading may empty `saved`
    if zero.is_zero(optimizer):
        zero.load_local_state(optimizer, saved)
    else:
        optimizer.load_state_dict(saved)
    for old, group in zip(before, optimizer.param_groups, strict=True):
        for key, value in group.items():  # such as a learning rate on the GPU, which stays there
            if isinstance(value, torch.Tensor) and isinstance(old.get(key), torch.Tensor):
                group[key] = old[key].copy_(value)
    if dtypes and per_parameter:
        _undo_casts(optimizer, per_parameter, dtypes)
    if isinstance(optimizer, torch.optim.Optimizer):
        optimizer.zero_grad()
    for each in wrapping_chain(optimizer):
        if isinstance(each, torch.optim.Optimizer):
            mark_stepped(each)


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _saved_states(saved: Any) -> list[Any]:
    """Each parameter's state in order, or nothing if `saved` is not in torch's form."""
    match saved:
        case {"state": dict(state), "param_groups": [{"params": list()}, *_] as groups}:
            return [state.get(key) for group in groups for key in group["params"]]
    return []


def _undo_casts(optimizer: Any, saved: list[Any], dtypes: str | list[str]) -> None:
    """torch casts all state to its parameter's dtype, and garbles text."""
    states = getattr(optimizer.optim if zero.is_zero(optimizer) else optimizer, "state", None)
    if not isinstance(states, dict):
        return
    for index, (parameter, own) in enumerate(zip(_parameters(optimizer), saved, strict=False)):
        if own and parameter in states:
            was = dtypes if isinstance(dtypes, str) else dtypes[index]
            # If the script has given the parameter another dtype, state of the old one follows it.
            follows = None if was == str(parameter.dtype) else was
            states[parameter] = _uncast(states[parameter], own, follows)


def _uncast(loaded: Any, saved: Any, follows: str | None) -> Any:
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        is_right = loaded.dtype == saved.dtype or str(saved.dtype) == follows
        return loaded if is_right else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        for key in saved.keys() & loaded.keys():
            loaded[key] = _uncast(loaded[key], saved[key], follows)
    elif type(saved) in (list, tuple) and type(loaded) is type(saved) and len(loaded) == len(saved):
        return type(saved)(_uncast(*pair, follows) for pair in zip(loaded, saved, strict=True))
    return saved if isinstance(saved, str) else loaded
