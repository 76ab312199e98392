"""Nested containers of tensors: copying them, and restoring a plain dict in place."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from traincore._state import configs
from traincore._state.plain_values import SCALAR_TYPES

_CONTAINERS = (dict, list, tuple, deque)
_MAX_DEPTH = 200  # a store refuses what is deeper, and cycles, with the key


def tensors_in(tree: Any, within: tuple[int, ...] = ()) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, _CONTAINERS) and id(tree) not in within and len(within) < _MAX_DEPTH:
        within = (*within, id(tree))
        for item in tree.values() if isinstance(tree, dict) else tree:
            if type(item) not in SCALAR_TYPES:
                yield from tensors_in(item, within)


def has_shards(tree: Any) -> bool:
    return any(map(_is_sharded, tensors_in(tree)))


def meshes_in(state: Mapping[str, Any]) -> list[Any]:
    """The device meshes over which the live state is sharded."""
    trees = [t.state_dict() if isinstance(t, torch.nn.Module) else t for t in state.values()]
    sharded: Iterator[Any] = filter(_is_sharded, tensors_in(trees))
    return list({id(tensor.device_mesh): tensor.device_mesh for tensor in sharded}.values())


def _is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # a DTensor, whose module is slow to import


def devices_in(tree: Any) -> list[str]:
    """Each tensor's device, or nothing if all are on the CPU."""
    devices = [str(tensor.device) for tensor in tensors_in(tree)]
    return devices if set(devices) - {"cpu"} else []


def copy_tree(tree: Any, devices: list[str] | None = None) -> Any:
    """A deep copy that keeps shared memory shared, with its tensors on the CPU or on `devices`."""
    copies: dict[int, Any] = {}
    storages: dict[tuple[object, int], torch.UntypedStorage] = {}
    for index, tensor in enumerate(tensors_in(tree)):
        if id(tensor) not in copies:
            device = _if_present(devices[index]) if devices else torch.device("cpu")
            copies[id(tensor)] = _copy_tensor(tensor, device, storages)
    return copy.deepcopy(tree, copies)


def storage_key(tensor: torch.Tensor) -> tuple[object, int]:
    """Equal for tensors that share memory."""
    if _is_plain(tensor):
        return tensor.device, tensor.untyped_storage().data_ptr()
    return None, id(tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_quantized
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense and tensor.numel() > 0


def _if_present(name: str) -> torch.device:
    device = torch.device(name)
    backend = getattr(torch, device.type, None)
    if device.type == "cpu" or backend is None or not backend.is_available():
        return torch.device("cpu")
    return device if (device.index or 0) < backend.device_count() else torch.device(device.type)


def _copy_tensor(
    tensor: torch.Tensor, device: torch.device, storages: dict[Any, torch.UntypedStorage]
) -> torch.Tensor:
    if isinstance(tensor, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
        return tensor
    source = tensor.detach().resolve_conj().resolve_neg()
    if _is_plain(source):
        if (key := storage_key(source)) not in storages:
            whole = source.new_empty(0, dtype=torch.uint8).set_(source.untyped_storage())
            storages[key] = whole.to(device, copy=True).untyped_storage()
        result = torch.empty(0, dtype=source.dtype, device=storages[key].device)
        result.set_(storages[key], source.storage_offset(), source.shape, source.stride())
    else:
        result = source.clone() if _is_sharded(source) else source.to(device, copy=True)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(result, tensor.requires_grad)
    return result.requires_grad_(tensor.requires_grad and tensor.is_leaf)


class InPlace:
    """Restores containers and tensors in place, so that references to them stay good.

    A live tensor is written to only if it shares memory with the same others as the saved one
    did. Otherwise restoring `{"best": model.state_dict()}` could overwrite the model.
    """

    def __init__(self) -> None:
        self._saved_of_live: dict[object, object] = {}
        self._restored: dict[object, torch.Tensor] = {}
        self._containers: set[int] = set()

    def note_restored(self, live: Any, saved: Any) -> None:
        """Learn which live tensors already hold which saved ones."""
        for ours, theirs in zip(tensors_in(live), tensors_in(saved), strict=False):
            self._saved_of_live[storage_key(ours)] = storage_key(theirs)
            self._restored[_view_key(theirs)] = ours

    def restore(self, live: Any, saved: Any, own: Any) -> Any:
        """Return what should stand where `live` does. `own` is a private copy of `saved`."""
        if type(saved) in SCALAR_TYPES:
            return own
        if isinstance(saved, torch.Tensor):
            return self._restore_tensor(live, saved, own)
        if configs.is_config(live):
            return configs.made_like(live, own, in_place=True)
        reusable = type(live) is type(saved) and id(live) not in self._containers
        if isinstance(saved, dict):
            return self.restore_dict(live if reusable else copy.copy(own), saved, own)
        if type(saved) not in (list, tuple, deque):
            return own
        olds = [*(live if reusable else ()), *[None] * len(saved)]
        items = [self.restore(*each) for each in zip(olds, saved, own, strict=False)]
        if type(saved) is tuple:
            return tuple(items)
        target = (
            live if reusable and getattr(live, "maxlen", 0) == getattr(own, "maxlen", 0) else own
        )
        self._containers.add(id(target))
        target.clear()
        target.extend(items)
        return target

    def restore_dict(self, live: Any, saved: Any, own: Any) -> Any:
        self._containers.add(id(live))
        pairs = zip(saved.items(), own.values(), strict=True)
        items = [(key, self.restore(live.get(key), old, mine)) for (key, old), mine in pairs]
        live.clear()
        for key, value in items:
            live[key] = value
        return live

    def _restore_tensor(self, live: Any, saved: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        shared = self._restored.get(_view_key(saved))
        if _fits(live, saved) and (shared is None or _view_key(shared) == _view_key(live)):
            source = storage_key(saved)
            if self._saved_of_live.setdefault(storage_key(live), source) == source:
                with torch.no_grad():
                    own = live.copy_(saved)
                return self._restored.setdefault(_view_key(saved), own) if shared is None else own
        if shared is not None:
            return shared
        if isinstance(live, torch.Tensor) and live.device != own.device:
            own = own.to(live.device)
        self._restored[_view_key(saved)] = own
        return own


def _view_key(tensor: torch.Tensor) -> object:
    if not _is_plain(tensor):
        return id(tensor)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return storage_key(tensor), layout


def _fits(live: Any, saved: torch.Tensor) -> bool:
    if not isinstance(live, torch.Tensor) or not (_is_plain(live) and _is_plain(saved)):
        return False
    is_writable = live.is_leaf and not live.is_inference() and 0 not in live.stride()
    return is_writable and (live.shape, live.dtype) == (saved.shape, saved.dtype)
