"""Restoring containers and tensors in place, so that the script's references stay good."""

import copy
from collections import deque
from typing import Any

import torch

from traincore._state import configs
from traincore._state.plain_values import SCALAR_TYPES
from traincore._state.trees import is_plain, storage_key, tensors_in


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
    if not is_plain(tensor):
        return id(tensor)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return storage_key(tensor), layout


def _fits(live: Any, saved: torch.Tensor) -> bool:
    if not isinstance(live, torch.Tensor) or not (is_plain(live) and is_plain(saved)):
        return False
    is_writable = live.is_leaf and not live.is_inference() and 0 not in live.stride()
    return is_writable and (live.shape, live.dtype) == (saved.shape, saved.dtype)
