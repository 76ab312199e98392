"""Which of the state's tensors look frozen. Only their contents tell whether they are."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from traincore import TensorParts
from traincore_checkpoint._parameters import _FEW_ITEMS, _search, address_of

_LARGE = 4096  # bytes; a smaller buffer is simply stored, so that a resume never depends on it


class FrozenSelection:
    """Selects the parameters that require no gradient, and a model's other large tensors."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._models = {k for k, v in state.items() if isinstance(v, nn.Module | torch.Tensor)}
        self._trainable: set[int] = set()
        self._frozen: set[int] = set()
        self._buffers: set[int] = set()
        for thing in modules_and_tensors_in(state):
            is_module = isinstance(thing, nn.Module)
            for tensor in _parameters(thing) if isinstance(thing, nn.Module) else [thing]:
                if tensor.requires_grad:
                    self._trainable.update(_addresses(tensor))
                elif is_module or isinstance(tensor, nn.Parameter):
                    self._frozen.update(_addresses(tensor))
            for buffer in thing.buffers() if isinstance(thing, nn.Module) else ():
                self._buffers.update(_addresses(buffer))

    @property
    def is_empty(self) -> bool:
        return not (self._models or self._trainable or self._frozen or self._buffers)

    def looks_frozen(self, entry: str | None, tensor: torch.Tensor) -> bool:
        """`tensor` is a plain one, as a file holds it. `entry` is None for a file of shards."""
        address = tensor.data_ptr()
        if address in self._trainable or not tensor.numel():
            return False
        is_in_model = entry in self._models or address in self._buffers
        return address in self._frozen or (is_in_model and tensor.nbytes >= _LARGE)

    def could_be_frozen(self, entry: str, tensor: torch.Tensor) -> bool:
        """Whether it looks frozen now, or would if it required no gradient."""
        is_trainable = tensor.numel() > 0 and tensor.data_ptr() in self._trainable
        return is_trainable or self.looks_frozen(entry, tensor)


def modules_and_tensors_in(state: Mapping[str, Any]) -> Iterator[nn.Module | torch.Tensor]:
    """Those that are entries of the state, or lie in its containers and wrapper objects."""
    for thing in state.values():
        found = _search([thing], _FEW_ITEMS)
        yield from (each for each in found if isinstance(each, nn.Module | torch.Tensor))


def _parameters(module: nn.Module) -> Iterator[torch.Tensor]:
    return (each for _, each in module.named_parameters(remove_duplicate=False))


def _addresses(tensor: torch.Tensor) -> list[int]:
    parts = None if type(tensor) is nn.Parameter else TensorParts.of(tensor)
    return [
        address
        for each in (parts.tensors() if parts else [tensor])
        if (address := address_of(each))
    ]
