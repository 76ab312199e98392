"""Moves a batch of nested containers to a device, and finds how many samples it holds."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch, with every member that has a `to` method moved to the device."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda" and batch.is_cpu)
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    return _map_members(lambda member: to_device(member, device), batch)


def batch_sizes(batch: Any) -> Iterator[int]:
    """How many samples each part of the batch seems to hold."""
    if isinstance(batch, PackedSequence):
        yield int(batch.batch_sizes[0])
    elif isinstance(batch, torch.Tensor):
        if batch.ndim:
            yield batch.size(0)
    elif hasattr(batch, "shape"):
        yield from batch.shape[:1]
    elif isinstance(batch, list | tuple) and batch and all(map(_is_one_value, batch)):
        yield len(batch)
    else:
        for member in _members(batch):
            yield from batch_sizes(member)


def _is_one_value(item: object) -> bool:
    return isinstance(item, str | bytes | int | float)


def _members(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    if isinstance(batch, list | tuple):
        return list(batch)
    return list(_fields(batch).values())


def _fields(batch: Any) -> dict[str, Any]:
    fields = dataclasses.fields(batch) if dataclasses.is_dataclass(type(batch)) else ()
    return {field.name: getattr(batch, field.name) for field in fields}


def _map_members(function: Callable[[Any], Any], batch: Any) -> Any:
    """Map into a new container of the same type, because the loader may reuse the old one."""
    if isinstance(batch, Mapping):
        mapping = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            mapping[key] = function(value)
        return mapping
    if isinstance(batch, list | tuple):
        return same_sequence_type(batch, [function(item) for item in batch])
    if fields := _fields(batch):
        batch = copy.copy(batch)
        for name, value in fields.items():
            object.__setattr__(batch, name, function(value))  # the dataclass may be frozen
    return batch


def same_sequence_type(sequence: Any, items: list[Any]) -> Any:
    """The items as a list, tuple or named tuple of the sequence's type."""
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)
