"""The whole state of a checkpoint whose ranks each saved a part, for use outside the run."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from traincore._checkpointing.optimizer_pieces import (
    OptimizerPieces,
    is_saved_optimizer,
    plain_names,
    saved_names,
)
from traincore._checkpointing.pieces import Piece, conflict_in, joined
from traincore._checkpointing.saved_ranks import own_parameters, slice_of
from traincore._state.comparison import Path
from traincore._state.leaves import leaves, value_at
from traincore._state.read_back import place
from traincore._state.row_shards import name_of
from traincore._types.checkpoints import SavedShards, Snapshot
from traincore._utils.messages import warn

_Version = dict[Path, list[Piece]]
"""The leaves of ranks that agree on every parameter that they have in common."""


def whole_state(snapshots: dict[int, Snapshot]) -> dict[str, Any]:
    """Every entry, with what any rank had in it. Sharded tensors stay unread."""
    state, parameters = {}, own_parameters(snapshots)
    for name in dict.fromkeys(name for each in snapshots.values() for name in each.state):
        holders = {rank: each for rank, each in snapshots.items() if name in each.state}
        if all(is_saved_optimizer(each, name) for each in holders.values()):
            state[name] = _optimizer(name, holders)
        else:
            state[name] = _entry(name, holders, parameters)
    return state


def _optimizer(name: str, holders: Mapping[int, Snapshot]) -> dict[str, Any]:
    """The groups are joined by their place. Of two states of one parameter, the first is given."""
    by_rank = (plain_names(saved_names(each, name)) for each in holders.values())
    groups = [
        list(dict.fromkeys(each for group in alike for each in group))
        for alike in zip_longest(*by_rank, fillvalue=[])
    ]
    pieces = OptimizerPieces(name, holders)
    return pieces.state_dict(groups, dict.fromkeys(pieces.options))


def _entry(name: str, holders: Mapping[int, Snapshot], parameters: set[Path]) -> Any:
    versions: dict[int, _Version] = {}  # by the first rank of each
    for rank, snapshot in holders.items():
        own = {
            path: Piece(rank, value, slice_of(snapshot, name_of(path)))
            for path, value, _ in leaves(snapshot.state[name], (name,))
        }
        compared = [path for path in own if path in parameters]
        alike = (
            version
            for version in versions.values()
            if not any(_is_other(version.get(path, []), own[path]) for path in compared)
        )
        if (version := next(alike, None)) is None:
            version = versions[rank] = {}
        for path, piece in own.items():
            version.setdefault(path, []).append(piece)
    first, *others = versions
    whole = _tree(versions[first], holders)
    if others and not isinstance(whole, dict):
        whole = {f"rank{first}": whole}
    for rank in others:
        version, firsts = versions[rank], versions[first]
        tree = _tree(
            {p: v for p, v in version.items() if not _is_shared(v, firsts.get(p))}, holders
        )
        is_flat = isinstance(tree, dict)
        whole |= (
            {f"rank{rank}.{k}": v for k, v in tree.items()} if is_flat else {f"rank{rank}": tree}
        )
    if others:
        warn(
            f"ranks hold different parameters under the same names in {place(name, ())}. Those "
            f"that are not rank {first}'s have their rank in front, as in 'rank{others[0]}.'."
        )
    return whole


def _is_other(known: list[Piece], piece: Piece) -> bool:
    alike = next((each for each in known if each.span == piece.span), piece)
    return conflict_in([alike, piece]) is not None


def _is_shared(pieces: list[Piece], firsts: list[Piece] | None) -> bool:
    """Whether it was stored once for both, as the dense layers beside a rank's own experts are."""
    if firsts is None or pieces[0].held:
        return False
    own, first = pieces[0].value, firsts[0].value
    is_sharded = isinstance(own, SavedShards) and isinstance(first, SavedShards)
    return own is first or (is_sharded and own.key == first.key)


def _tree(version: _Version, holders: Mapping[int, Snapshot]) -> Any:
    """Put the leaves into containers like those that they came from."""

    def build(paths: list[Path], depth: int) -> Any:
        deeper = [path for path in paths if len(path) > depth]
        if not deeper:
            return joined(version[paths[0]])
        like = value_at(holders[version[deeper[0]][0].rank].state, deeper[0][:depth])
        by_key: dict[Any, list[Path]] = {}
        for path in deeper:
            by_key.setdefault(path[depth], []).append(path)
        items = {key: build(inner, depth + 1) for key, inner in by_key.items()}
        return items if isinstance(like, dict) else type(like)(items.values())

    return build(list(version), 1) if version else {}
