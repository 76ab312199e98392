"""The `requires_grad` flags and dtypes of tensors that the run has changed."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch

Tensors = Mapping[str, torch.Tensor]


class FlagTracker:
    """Compares with the script's own choices, which a new start is free to make anew."""

    def __init__(self, parameters: Tensors, buffers: Tensors) -> None:
        self._at_entry = _flags(parameters)
        self._at_training: dict[str, bool] = {}
        self._dtypes = _dtypes(parameters, buffers)

    def before_training(self, parameters: Tensors) -> None:
        self._at_training = _flags(parameters)

    def changed_flags(self, parameters: Tensors) -> dict[str, bool]:
        keys, flags = list(parameters), list(map(attrgetter("requires_grad"), parameters.values()))
        known = filter(None, (self._at_entry, self._at_training))
        earlier = [each for each in known if not _holds(each, keys, flags)]
        now = dict(zip(keys, flags, strict=True)) if earlier else {}
        return {k: flag for each in earlier for k, flag in now.items() if each.get(k) != flag}

    def changed_dtypes(self, parameters: Tensors, buffers: Tensors) -> dict[str, str]:
        dtypes = list(map(attrgetter("dtype"), [*parameters.values(), *buffers.values()]))
        if _holds(self._dtypes, [*parameters, *buffers], dtypes):
            return {}
        now = _dtypes(parameters, buffers)
        return {
            key: str(dtype) for key, dtype in now.items() if self._dtypes.get(key, dtype) != dtype
        }

    def undo_repeated_changes(self, parameters: Tensors) -> None:
        set_flags(parameters, self._at_training)


def set_flags(parameters: Tensors, flags: Mapping[str, bool]) -> None:
    for key, flag in flags.items():
        if key in parameters and parameters[key].requires_grad != flag:
            parameters[key].requires_grad_(flag)


def set_dtypes(tensors: Tensors, dtypes: Mapping[str, str]) -> None:
    """Cast in place. This comes before loading, which would round the saved values."""
    for key in dtypes.keys() & tensors.keys():
        if (dtype := getattr(torch, dtypes[key].removeprefix("torch."))) != tensors[key].dtype:
            tensors[key].data = tensors[key].data.to(dtype)


def _holds(mapping: Mapping[str, object], keys: list[str], values: list[Any]) -> bool:
    """Whether it has just these items, in order. Lists compare much faster than large dicts."""
    return list(mapping.values()) == values and list(mapping) == keys


def _flags(parameters: Tensors) -> dict[str, bool]:
    return {key: tensor.requires_grad for key, tensor in parameters.items()}


def _dtypes(*tensors: Tensors) -> dict[str, torch.dtype]:
    return {key: tensor.dtype for each in tensors for key, tensor in each.items()}
