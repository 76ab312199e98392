"""Making one value of what several ranks saved under one name."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from traincore._compat.fsdp1 import Slice
from traincore._state.checksums import checksum
from traincore._types.checkpoints import SavedShards


class Piece(NamedTuple):
    """What one rank saved: a whole value, or the range `held` of a tensor."""

    rank: int
    value: Any
    held: Slice | None = None

    @property
    def span(self) -> tuple[int, ...]:
        return (self.held.start, self.held.stop) if self.held else ()


def conflict_in(pieces: Sequence[Piece]) -> tuple[int, int] | None:
    """Two ranks that saved different values for the same elements."""
    firsts: dict[tuple[int, ...], Piece] = {}
    for piece in pieces:
        if not is_equal((first := firsts.setdefault(piece.span, piece)).value, piece.value):
            return first.rank, piece.rank
    return None


def is_equal(one: Any, other: Any) -> bool:
    if one is other or (_is_unread(one) and _is_unread(other) and one.key == other.key):
        return True
    if getattr(one, "shape", None) != getattr(other, "shape", None) or _is_skipped(one, other):
        return False
    if type(one) is type(other) and isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_equal, one, other))
    if type(one) is type(other) and isinstance(one, dict):
        return one.keys() == other.keys() and all(is_equal(one[key], other[key]) for key in one)
    return checksum(_whole(one)) == checksum(_whole(other))


def joined(pieces: Sequence[Piece], wanted: Slice | None = None) -> Any:
    """The range `wanted` of the value, or all of it. An earlier piece wins over a later one."""
    first = pieces[0]
    shape = first.held.whole_shape if first.held else tuple(getattr(first.value, "shape", ()))
    if (first.held is None and wanted is None) or (wanted and wanted.whole_shape != shape):
        return first.value  # if it has another shape, the restore says so
    if _is_skipped(*(piece.value for piece in pieces)):
        return torch.empty(0, device="meta")
    if wanted is not None:
        return _read_range(pieces, wanted)

    def read_whole() -> torch.Tensor:
        return _read_range(pieces, Slice(0, math.prod(shape), shape, shape))

    def read_like(like: Any) -> torch.Tensor:
        return read_whole() if like is None else sharded_like(read_whole(), like)

    # It is left unread, so that a rank holds only one whole tensor at a time.
    key = f"the ranges that begin with {id(first.value)}"
    return SavedShards(key=key, shape=shape, read_whole=read_whole, read_like=read_like)


def sharded_like(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """This rank's shard, on the CPU. Every rank has the whole tensor, so nothing is sent."""
    from torch.distributed.tensor import distribute_tensor

    shard = distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)
    return shard.to("cpu", copy=True)


def _read_range(pieces: Sequence[Piece], wanted: Slice) -> torch.Tensor:
    first = pieces[0]._replace(value=_whole(pieces[0].value))
    ranges = {piece.span: piece for piece in reversed(pieces)} if first.held else {(): first}
    result = torch.zeros(math.prod(wanted.local_shape), dtype=first.value.dtype, device="cpu")
    for span, piece in ranges.items():
        start, stop = span or (0, math.prod(wanted.whole_shape))
        if (begin := max(start, wanted.start)) < (end := min(stop, wanted.stop)):
            values = piece.value.reshape(-1)[begin - start : end - start]
            result[begin - wanted.start : end - wanted.start] = values
    return result.view(wanted.local_shape)


def _is_skipped(*values: object) -> bool:
    """Whether the store has left any of them to the script, so that its values are unknown."""
    return any(type(each) is torch.Tensor and each.is_meta for each in values)


def _is_unread(value: object) -> bool:
    return isinstance(value, SavedShards)


def _whole(value: Any) -> Any:
    return value.read_whole() if _is_unread(value) else value
