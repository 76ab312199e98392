"""Nested containers of tensors: finding the tensors, and copying them."""

import copy
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch

from traincore._compat.subclasses import TensorParts
from traincore._state.plain_values import SCALAR_TYPES

_CPU = torch.device("cpu")
_Storages = dict[tuple[object, int], tuple[torch.Tensor, torch.Tensor]]
"""Each storage and its copy, by address. It is held so that no later one gets that address."""
_CONTAINERS = (dict, list, tuple, deque)
_LEAVES = SCALAR_TYPES | {torch.Tensor, np.ndarray}
_MANY_ITEMS = 64
_MAX_DEPTH = 200  # a store refuses what is deeper, and cycles, with the key


def tensors_in(tree: Any, within: tuple[int, ...] = ()) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, _CONTAINERS) and id(tree) not in within and len(within) < _MAX_DEPTH:
        within, items = (*within, id(tree)), tree.values() if isinstance(tree, dict) else tree
        if len(items) > _MANY_ITEMS and (leaves := _leaves_of_table(items)) is not None:
            yield from [leaf for leaf in leaves if type(leaf) is torch.Tensor]
            return
        for item in items:
            if type(item) not in SCALAR_TYPES:
                yield from tensors_in(item, within)


def _leaves_of_table(items: Collection[Any]) -> Collection[Any] | None:
    """A fast path for a flat container, or one of flat rows such as a replay buffer."""
    kinds = set(map(type, items))
    if kinds <= {tuple, list} or kinds == {dict}:
        items = list(chain.from_iterable(map(dict.values, items) if dict in kinds else items))
        kinds = set(map(type, items))
    return items if kinds <= _LEAVES else None


def is_distributed() -> bool:
    """If so, any `state_dict` may be a collective, which all ranks must call in step."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def has_shards(tree: Any) -> bool:
    return any(map(is_sharded, tensors_in(tree)))


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # a DTensor, whose module is slow to import


def devices_in(tree: Any) -> list[str]:
    """Each tensor's device, or nothing if all are on the CPU."""
    devices = list(map(attrgetter("device"), tensors_in(tree)))
    names = {device: str(device) for device in set(devices)}
    return list(map(names.__getitem__, devices)) if set(names.values()) - {"cpu"} else []


def copy_tree(
    tree: Any, devices: list[str] | None = None, known: Mapping[int, torch.Tensor] | None = None
) -> Any:
    """A deep copy that keeps shared memory shared, with its tensors on the CPU or on `devices`.

    `known` has the copies that exist already, by the ids of their originals.
    """
    return _copy_tree(tree, map(_if_present, devices) if devices else repeat(_CPU), {}, known)


def storage_key(tensor: torch.Tensor) -> tuple[object, int]:
    """Equal for tensors that share memory."""
    if is_plain(tensor):
        return tensor.device, tensor.untyped_storage().data_ptr()
    return None, id(tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_quantized
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense and tensor.numel() > 0


def _if_present(name: str) -> torch.device:
    device = torch.device(name)
    backend = getattr(torch, device.type, None)
    if device.type == "cpu" or backend is None or not backend.is_available():
        return torch.device("cpu")
    return device if (device.index or 0) < backend.device_count() else torch.device(device.type)


def _copy_tree(
    tree: Any,
    devices: Iterator[torch.device],
    storages: _Storages,
    known: Mapping[int, torch.Tensor] | None = None,
) -> Any:
    copies: dict[int, Any] = dict(known or {})
    for tensor, device in zip(tensors_in(tree), devices, strict=False):
        if id(tensor) not in copies:
            copies[id(tensor)] = _copy_tensor(tensor, device, storages)
    return copy.deepcopy(tree, copies)


def _copy_tensor(tensor: torch.Tensor, device: torch.device, storages: _Storages) -> torch.Tensor:
    if isinstance(tensor, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
        return tensor
    if parts := TensorParts.of(tensor):  # many subclasses cannot be cloned or moved
        data = parts.data if parts.data.is_meta else _copy_tensor(parts.data, device, storages)
        attributes = _copy_tree(parts.attributes, repeat(device), storages)
        return replace(parts, data=data, attributes=attributes).build(device)
    if is_sharded(tensor) and TensorParts.of((sharded := cast(Any, tensor).detach()).to_local()):
        shard = _copy_tensor(sharded.to_local(), device, storages)
        layout = {"shape": sharded.shape, "stride": sharded.stride()}
        copied = sharded.from_local(shard, sharded.device_mesh, sharded.placements, **layout)
        return cast(torch.Tensor, copied)
    source = tensor.detach().resolve_conj().resolve_neg()
    if is_plain(source):
        if (key := storage_key(source)) not in storages:
            whole = source.new_empty(0, dtype=torch.uint8).set_(source.untyped_storage())
            # Unlike `to`, `copy_` lets `releasing` read a saved tensor in parts.
            storages[key] = whole, torch.empty_like(whole, device=device).copy_(whole)
        storage = storages[key][1].untyped_storage()
        result = torch.empty(0, dtype=source.dtype, device=storage.device)
        result.set_(storage, source.storage_offset(), source.shape, source.stride())
    else:
        result = source.to(device, copy=True)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(result, tensor.requires_grad)
    return result.requires_grad_(tensor.requires_grad and tensor.is_leaf)
