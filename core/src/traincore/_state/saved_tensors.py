"""Reading a loaded checkpoint's large tensors without holding the state in memory twice.

A store may map its files. Each page that is read then counts as the process's memory, until the
store releases it. So large tensors are read in parts, and each part is released after its turn.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from traincore._state.trees import is_plain, storage_key, tensors_in

Release = Callable[[torch.Tensor], None]

_LARGE = 64 << 10  # bytes; a smaller tensor is quicker to copy than to keep track of
_PART = 8 << 20
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8)


def releasing(release: Release | None) -> AbstractContextManager[Any]:
    """A context in which each large tensor is passed to `release` once it is copied or compared."""
    return nullcontext() if release is None else _ReleaseAfterReading(release)


class _ReleaseAfterReading(TorchFunctionMode):
    """A mode also sees the copies that a `load_state_dict` makes, whoever wrote it."""

    def __init__(self, release: Release) -> None:
        super().__init__()
        self._release = release

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and not kwargs and len(args) == 2 and _can_split(*args):
            for target, source in _in_parts(args[0].detach(), args[1]):
                target.copy_(source)
                self._release(source)
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.equal and len(args) == 2 and _are_apart(*args):
            self._release(args[0])  # our comparisons name the saved tensor first
        return result


def _can_split(target: torch.Tensor, source: Any) -> bool:
    if not (_are_apart(target, source) and source.nbytes >= _LARGE):
        return False
    is_recorded = torch.is_grad_enabled() and (target.requires_grad or source.requires_grad)
    return target.shape == source.shape and not is_recorded


def _are_apart(one: Any, other: Any) -> bool:
    """False if a module has kept the saved tensor itself, and so may have written to it."""
    return is_plain(one) and is_plain(other) and storage_key(one) != storage_key(other)


def _in_parts(one: torch.Tensor, other: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    rows = max(1, _PART * len(other) // other.nbytes)
    return zip(torch.split(one, rows), torch.split(other, rows), strict=True)


def equal_in_checkpoint(
    live: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[int, torch.Tensor]:
    """The saved tensors that can stand in for copies of live ones, by the ids of those.

    A saved tensor must have the same bits, and share its memory with the same other tensors.
    """
    pairs = [
        (ours, theirs)
        for name in live.keys() & saved.keys()
        for ours, theirs in zip(tensors_in(live[name]), tensors_in(saved[name]), strict=False)
        if _has_same_bits(ours, theirs)
    ]
    equal = {id(ours): theirs for ours, theirs in pairs}
    saved_of_live, live_of_saved = defaultdict(set), defaultdict(set)
    for ours in tensors_in(live) if pairs else ():
        key = storage_key(equal[id(ours)]) if id(ours) in equal else None
        saved_of_live[storage_key(ours)].add(key)
        live_of_saved[key].add(storage_key(ours))
    return {
        id(ours): equal[id(ours)]
        for ours, theirs in pairs
        if len(saved_of_live[storage_key(ours)]) == len(live_of_saved[storage_key(theirs)]) == 1
    }


def _has_same_bits(live: Any, saved: Any) -> bool:
    if type(live) is not type(saved) or live.requires_grad != saved.requires_grad:
        return False
    if hasattr(live, "to_local"):
        is_alike = (live.device_mesh, live.placements) == (saved.device_mesh, saved.placements)
        return is_alike and _has_same_bits(live.detach().to_local(), saved.detach().to_local())
    if not (_is_one_large_block(live) and _is_one_large_block(saved) and _are_apart(live, saved)):
        return False
    if (live.shape, live.dtype) != (saved.shape, saved.dtype):
        return False
    sizes = live.nbytes, *(each.storage_offset() * each.itemsize for each in (live, saved))
    widest = next(kind for kind in _INTEGERS if not any(n % kind.itemsize for n in sizes))
    parts = _in_parts(*(each.detach().view(-1).view(widest) for each in (live, saved)))
    return all(torch.equal(theirs, ours.to(theirs.device)) for ours, theirs in parts)


def _is_one_large_block(tensor: torch.Tensor) -> bool:
    is_large = is_plain(tensor) and tensor.nbytes >= _LARGE
    return is_large and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
