"""The `requires_grad` flags and dtypes of tensors that the run has changed."""

from collections.abc import Mapping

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
        now = _flags(parameters)
        earlier = [each for each in (self._at_entry, self._at_training) if each and each != now]
        return {k: flag for each in earlier for k, flag in now.items() if each.get(k) != flag}

    def changed_dtypes(self, parameters: Tensors, buffers: Tensors) -> dict[str, str]:
        if (now := _dtypes(parameters, buffers)) == self._dtypes:
            return {}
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


def _flags(parameters: Tensors) -> dict[str, bool]:
    return {key: tensor.requires_grad for key, tensor in parameters.items()}


def _dtypes(*tensors: Tensors) -> dict[str, torch.dtype]:
    return {key: tensor.dtype for each in tensors for key, tensor in each.items()}
