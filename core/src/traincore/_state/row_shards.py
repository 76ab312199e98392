"""A `state_dict` with `ShardedTensor`s, as plain tensors of this rank's rows."""

from collections.abc import Mapping
from typing import Any

import torch

from traincore._compat.fsdp1 import Slice
from traincore._compat.sharded_tensors import in_use, is_sharded_tensor, local_rows
from traincore._state.comparison import Path
from traincore._state.leaves import leaves, with_values

_HELD = "_traincore_slice"  # marks a view that was made here with its range


def as_rows(contents: Any) -> Any:
    views = {}
    for path, tensor in _sharded_tensors(contents).items():
        views[path], held = local_rows(tensor)
        setattr(views[path], _HELD, held)
    return with_values(contents, views)


def from_rows(thing: Any, saved: Any) -> Any:
    """Only its `state_dict` can make the `ShardedTensor`s that an object expects to load."""
    live = _sharded_tensors(_state_dict_of(thing)) if in_use() else {}
    rows = {path: value for path, value, _ in leaves(saved) if path in live} if live else {}
    with torch.no_grad():
        for path, value in rows.items():
            local_rows(live[path])[0].copy_(value)
    return with_values(saved, {path: live[path] for path in rows})


def slices_in(contents: Mapping[str, Any]) -> dict[str, Slice]:
    """The ranges of what `as_rows` made, by names such as `app.model.head.weight`."""
    return {
        name_of(path): getattr(value, _HELD)
        for name, tree in (contents.items() if in_use() else ())
        for path, value, _ in leaves(tree, (name,))
        if type(value) is torch.Tensor and hasattr(value, _HELD)
    }


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def _state_dict_of(thing: Any) -> Any:
    try:
        return thing.state_dict()
    except Exception:  # some have no state until they are restored
        return None


def _sharded_tensors(contents: Any) -> dict[Path, Any]:
    found = leaves(contents) if in_use() else ()
    return {path: value for path, value, _ in found if is_sharded_tensor(value)}
