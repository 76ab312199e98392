"""Finding the live tensors behind a run's state, and which of them are parameters.

A `state_dict` detaches its tensors, so a snapshot does not show which of them are parameters.
They share their memory with the live ones, so addresses are compared instead.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from traincore import Run, TensorParts
from traincore_checkpoint._compat import coo_parts, is_dtensor, local_tensor, parameters_of_module
from traincore_checkpoint._meshes import is_first_replica

# The search is bounded, because a wrapper object may refer to anything, such as a whole data set.
_MAX_DEPTH = 4
_FEW_ITEMS = 64
_MANY_ITEMS = 10_000
_SKIPPED = (str, int, float, bytes, type(None), type, ModuleType)


def parameter_addresses(state: Mapping[str, Any], saved: Mapping[str, Any]) -> set[int]:
    """The `address_of` each parameter in the state, also inside containers and wrapper objects.

    `state` holds the live objects, and `saved` what a snapshot has for each of them.
    """
    addresses: set[int] = set()
    visited: set[int] = set()
    for entry, thing in state.items():
        in_modules: list[torch.Tensor] = []
        for found in _search([thing], _FEW_ITEMS):
            if isinstance(found, torch.Tensor):
                addresses.add(address_of(found) if _is_parameter(found) else 0)
            elif isinstance(found, nn.Module):
                in_modules += _parameters_of(found)
            elif id(found) not in visited:  # a scheduler refers to its optimizer too
                visited.add(id(found))
                addresses |= _addresses_of(list(_parameters_of(found)))
        if in_modules:
            addresses.update(_saved_addresses(in_modules, saved.get(entry)))
    addresses.discard(0)
    return addresses


def _saved_addresses(parameters: list[torch.Tensor], saved: Any) -> set[int]:
    """The parameters' addresses. If `state_dict` copies them, the copies are found by shape."""
    addresses = _addresses_of(parameters)

    def saved_tensors() -> Iterator[torch.Tensor]:
        return (each for each in _search([saved], _MANY_ITEMS) if isinstance(each, torch.Tensor))

    if any(address_of(each) in addresses for each in saved_tensors()):
        return addresses
    shapes = {each.shape for each in parameters if address_of(each) and each.ndim}
    return addresses | {
        address_of(t) for t in saved_tensors() if address_of(t) and t.shape in shapes
    }


def _addresses_of(parameters: list[torch.Tensor]) -> set[int]:
    if set(map(type, parameters)) == {nn.Parameter}:
        with suppress(RuntimeError):  # some are sparse
            return set(map(torch.Tensor.data_ptr, parameters))
    return set(map(address_of, parameters))


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def address_of(tensor: torch.Tensor) -> int:
    """Where this rank's values of the tensor start in memory, or 0 if it has none."""
    try:
        if type(tensor) is nn.Parameter and tensor.layout is torch.strided:  # the fast path
            return tensor.data_ptr()
        return _values_of(tensor).data_ptr()
    except (RuntimeError, ValueError):  # a lazy parameter, or a subclass with no storage
        return 0


def likely_saved(run: Run) -> Mapping[str, Any]:
    """The state, or with a process group the tensors that this rank is sure to write.

    A `state_dict` may then be a collective that gathers the model, so none is called.
    """
    if not _is_distributed():
        return run.state
    held: dict[int, torch.Tensor] = {}
    for found in _search(run.state.values(), _FEW_ITEMS):
        tensors: Iterable[Any] = [found]
        if isinstance(found, nn.Module):
            tensors = chain(_parameters_of(found), found.buffers())
        elif isinstance(found, Optimizer):
            tensors = _search(getattr(found, "optim", found).state.values(), _FEW_ITEMS)
        for each in tensors:
            if is_first_replica(each) if is_dtensor(each) else not run.rank:
                held[address_of(each)] = local_tensor(each)
    return {"tensors": held}


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class SavedTensors:
    """The tensors that a state holds now. Tells whether an optimizer's step changes any."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._entries = list(state.values())
        # The tensors are held so that no other tensor can take one of their addresses.
        self._by_storage: dict[int, torch.Tensor] = {}
        self._has_unknown = False
        for entry in self._entries:
            found = list(_search([entry], _MANY_ITEMS))
            if not found and hasattr(entry, "state_dict"):
                if _is_distributed():  # it may be a collective, and only rank 0 is here
                    self._has_unknown |= not isinstance(entry, torch.amp.GradScaler | Iterable)
                else:
                    found = list(_search([entry.state_dict()], _MANY_ITEMS))
            for each in found:
                tensors = [each] if isinstance(each, torch.Tensor) else _parameters_of(each)
                self._by_storage |= {_storage_address(tensor): tensor for tensor in tensors}
        self._by_storage.pop(0, None)

    def are_changed_by(self, optimizer: Optimizer) -> bool:
        if self._has_unknown or any(entry is optimizer for entry in self._entries):
            return True
        # An optimizer skips frozen parameters, such as a backbone's under a linear probe.
        trained = (p for p in _parameters_of(optimizer) if p.requires_grad or p.grad is not None)
        return any(_storage_address(each) in self._by_storage for each in trained)


def _search(roots: Iterable[Any], max_items: int) -> Iterator[nn.Module | Optimizer | torch.Tensor]:
    """The modules, optimizers and other tensors among `roots`, their items and their attributes."""
    level, seen = list(roots), set()
    for _ in range(_MAX_DEPTH + 1):
        below: list[Any] = []
        for thing in level:
            kind = type(thing)  # `isinstance` would raise for a dead weak proxy
            if issubclass(kind, _SKIPPED) or id(thing) in seen:
                continue
            seen.add(id(thing))
            if issubclass(kind, nn.Module | Optimizer | torch.Tensor):
                yield thing
            elif issubclass(kind, dict | list | tuple):
                below += islice(thing.values() if isinstance(thing, dict) else thing, max_items)
            else:
                below += _attributes_of(thing)
        level = below


def _attributes_of(thing: object) -> list[Any]:
    """The values of an object's `__dict__` and `__slots__`, ignoring its own `__getstate__`."""
    state = object.__getstate__(thing)
    parts = state if isinstance(state, tuple) else (state,)
    return [value for part in parts if part for value in part.values()]


def _parameters_of(owner: nn.Module | Optimizer) -> Iterable[torch.Tensor]:
    if isinstance(owner, nn.Module):
        return parameters_of_module(owner)
    return (each for group in getattr(owner, "param_groups", ()) for each in group["params"])


def _values_of(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout is torch.strided:
        parts = TensorParts.of(local := local_tensor(tensor))
        return next(iter(parts.tensors()), parts.data) if parts else local
    return coo_parts(tensor)[1] if tensor.layout is torch.sparse_coo else tensor.values()


def _storage_address(tensor: torch.Tensor) -> int:
    """Equal for all views of one storage, and 0 if there is no storage."""
    if not (address := address_of(tensor)):
        return 0
    values = _values_of(tensor)
    return address - int(values.storage_offset()) * values.itemsize
