"""Reading a checkpoint's sharded tensors, each spread over the ranks as its live counterpart is."""

import copy
from argparse import Namespace
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from traincore._checkpointing.optimizer_pieces import is_saved_optimizer, saved_names
from traincore._checkpointing.pieces import sharded_like
from traincore._compat.fsdp1 import plain_name
from traincore._state.layout import Layout
from traincore._state.members import Members
from traincore._state.plain_values import SCALAR_TYPES
from traincore._state.trees import is_distributed, is_sharded
from traincore._state.views import named_tensors
from traincore._types.checkpoints import SavedShards, Snapshot


def with_shards_read(snapshot: Snapshot, live: Layout) -> Snapshot:
    """The snapshot with a tensor in place of each `SavedShards`, and sharded as `live` is."""
    if snapshot.load_own is None and not live.meshes:
        return snapshot
    likes, gradients = {}, {}
    if is_distributed():
        likes, gradients = dict(live.contents), Members(live.state).trained_tensors()
        tensors = named_tensors(live.state)
        for name in live.state.keys() & snapshot.state.keys():
            if is_saved_optimizer(snapshot, name):
                likes[name] = _like_parameters(snapshot, name, tensors)
    return replace(
        snapshot,
        state=_read(dict(snapshot.state), likes),
        internal=_read(dict(snapshot.internal), {"gradients": gradients}),
        load_own=None,
    )


def _like_parameters(snapshot: Snapshot, entry: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """A new optimizer has no state to look at, and its state is sharded as its parameters are."""
    saved = snapshot.state[entry]
    indices = (index for group in saved["param_groups"] for index in group["params"])
    names = (name for group in saved_names(snapshot, entry) for name in group)
    likes = {}
    for index, name in zip(indices, names, strict=False):
        if name and name in tensors and isinstance(state := saved["state"].get(index), dict):
            # Whole state beside a parameter that was sharded is the optimizer's own choice.
            was_whole = _was_whole(snapshot, name)
            keys = (k for k, each in state.items() if was_whole or isinstance(each, SavedShards))
            likes[index] = dict.fromkeys(keys, tensors[name])
    return {"state": likes}


def _was_whole(snapshot: Snapshot, name: str) -> bool:
    entry, _, key = plain_name(name).partition(".")
    module = snapshot.state.get(entry)
    parameter = module.get(key) if isinstance(module, dict) else None
    return isinstance(parameter, torch.Tensor) and not is_sharded(parameter)


def _read(saved: Any, like: Any) -> Any:
    if isinstance(saved, SavedShards):
        if not isinstance(like, torch.Tensor) or like.shape != saved.shape:
            return saved.read_like(None)
        return saved.read_like(like) if is_sharded(like) else saved.read_whole()
    if isinstance(saved, torch.Tensor) and is_sharded(like) and not is_sharded(saved):
        return sharded_like(saved, like) if saved.shape == like.shape else saved
    if isinstance(saved, Namespace | SimpleNamespace):
        return type(saved)(**_read(vars(saved), getattr(like, "__dict__", None)))
    if not isinstance(saved, dict | list | tuple | deque):
        return saved
    items = saved.items() if isinstance(saved, dict) else enumerate(saved)
    read = {
        key: new
        for key, old in items
        if type(old) not in SCALAR_TYPES and (new := _read(old, _inside(like, key))) is not old
    }
    if not read:
        return saved
    result = list(saved) if isinstance(saved, tuple) else copy.copy(saved)
    for key, value in read.items():
        result[key] = value
    return tuple(result) if isinstance(saved, tuple) else result


def _inside(like: Any, key: Any) -> Any:
    if isinstance(like, dict):
        return like.get(key)
    if isinstance(like, list | tuple):
        return like[key] if isinstance(key, int) and 0 <= key < len(like) else None
    return None
