"""Which of a rank's state is the same as rank 0's, and which is its own.

A `DTensor` is sharded. Any other leaf is replicated only if its checksum is that of rank 0's, or
if `DistributedDataParallel` keeps it so. All else is the rank's own.
"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import nn

from traincore._ranks.agreement import equal_on_all_ranks
from traincore._ranks.base import SingleProcess
from traincore._state.checksums import checksum
from traincore._state.comparison import Path, sample_of
from traincore._state.leaves import Leaf, leaves, value_at, with_values
from traincore._state.members import Members, parameters_of
from traincore._state.modules import bare_parameters
from traincore._state.optimizers import is_optimizer, wrapping_chain
from traincore._state.trees import (
    copy_tree,
    has_shards,
    is_plain,
    is_sharded,
    storage_key,
    tensors_in,
)

_SAMPLE = 1024  # elements; a larger tensor is read whole only if so many are as on rank 0
_PROBED = 8


class _Digest(NamedTuple):
    """What ranks compare in place of a leaf."""

    kind: str
    """`whole`, `sample`, `synced` or `sharded`."""
    value: object


@dataclass(frozen=True)
class OwnParts:
    """How one rank's state compares with rank 0's."""

    contents: Mapping[str, Any]
    shared: list[Path]
    """What is as on rank 0."""
    differing: list[Path]
    """The leaves that rank 0 lacks or has with another value, or on another mesh."""
    missing: list[Path]
    """The leaves of rank 0 that this rank lacks."""
    parameters: list[Path]
    """Those of `differing` that are parameters."""
    is_split: bool
    """Whether it is more than a replica of rank 0 with its own buffers and totals."""
    is_unanimous: bool
    """Whether all ranks know that none of them differs from rank 0."""

    def own_state(self) -> dict[str, Any]:
        """The contents, with None for whatever is as on rank 0. The tensors are the live ones."""
        state: dict[str, Any] = with_values(dict(self.contents), dict.fromkeys(self.shared))
        return state

    def to_gather(self, live: Mapping[str, Any]) -> dict[Path, Any]:
        """Copies of what differs, for a store that leaves everything but shards to rank 0."""
        parts = {}
        for name, *keys in (*self.differing, *self.missing):
            if isinstance(live[name], nn.Module) and keys:
                parts[name, keys[0]] = self.contents[name][keys[0]]
            elif has_shards(self.contents[name]):
                parts[name, *keys] = value_at(self.contents[name], tuple(keys))
            else:
                parts[name, None] = self.contents[name]
        copies: dict[Path, Any] = copy_tree(parts)
        return copies

    def not_to_gather(self, live: Mapping[str, Any]) -> list[str]:
        """The entries that `to_gather` cannot describe, as those of a pipeline's stages."""

        def is_whole(name: str) -> bool:
            is_plain_entry = name in live and not isinstance(live[name], nn.Module)
            return is_plain_entry and not has_shards(self.contents[name])

        names = {name for name, *_ in self.missing if not is_whole(name)}
        names |= {path[0] for path in self.differing if has_shards(value_at(self.contents, path))}
        return sorted(names)


class StateComparison:
    """Compares this rank's state with rank 0's. Every rank calls `own_parts`."""

    def __init__(
        self, ranks: SingleProcess, place: str, live: Mapping[str, Any], contents: Mapping[str, Any]
    ) -> None:
        self._ranks, self._place, self._live, self._contents = ranks, place, live, contents
        synced = _synced(live, contents, ranks.ddp.synced_parameters())
        self._found = {leaf.path: leaf for leaf in _leaves(contents, synced)}
        self.digests = _digests(self._found, synced)

    def own_parts(self, *, has_equal_digests: bool = False) -> OwnParts:
        """If the caller knows that all ranks have equal `digests`, none are sent."""
        ranks, found, digests = self._ranks, self._found, self.digests
        firsts = digests if has_equal_digests else ranks.broadcast(self._place, lambda: digests)
        same = {path for path, digest in digests.items() if digest == firsts.get(path)}
        is_unanimous = has_equal_digests
        sampled = [path for path, digest in firsts.items() if digest.kind == "sample"]
        if sampled and (sums := self._whole_sums(sampled, same, is_unanimous)) is not None:
            is_unanimous = is_unanimous and all(equal_on_all_ranks(ranks, self._place, sums))
            first_sums = sums if is_unanimous else ranks.broadcast(self._place, lambda: sums)
            same -= {path for path in sums if sums[path] != first_sums[path]}
        differing = [path for path in found if path not in same]
        missing = [path for path in firsts if path not in found]
        parameters = _parameters_among([found[path] for path in differing], self._live)
        is_split = bool(missing or parameters) or any(
            path not in firsts or found[path].is_optimizer_state for path in differing
        )
        shared = [path for path in found if path in same and digests[path].kind != "sharded"]
        return OwnParts(
            self._contents, shared, differing, missing, parameters, is_split, is_unanimous
        )

    def _whole_sums(
        self, sampled: list[Path], same: Set[Path], are_all_alike: bool
    ) -> dict[Path, int] | None:
        """The checksums of the tensors whose sample is as on rank 0. None if no rank has any.

        Rank 0 reads those of which any rank says so. All ranks read at once.
        """
        if not are_all_alike:
            rank = self._ranks.rank
            alike = sum(1 << index for index, path in enumerate(sampled) if path in same and rank)
            if not (anywhere := reduce(or_, self._ranks.exchange(self._place, alike))):
                return None
            wanted = alike if rank else anywhere
            sampled = [path for index, path in enumerate(sampled) if wanted >> index & 1]
        return {path: checksum(self._found[path].value) for path in sampled}


def with_shared(own: Mapping[str, Any], shared: list[Path], first: Mapping[str, Any]) -> Any:
    """Complete what `OwnParts.own_state` gave with rank 0's state."""
    return with_values(dict(own), {path: value_at(first, path) for path in shared})


def with_gathered(first: Mapping[str, Any], parts: Mapping[Path, Any]) -> Any:
    """Rank 0's state, with what `OwnParts.to_gather` gave put in."""
    paths = {path[:1] if path[1:] == (None,) else path: value for path, value in parts.items()}
    return with_values(dict(first), paths)


def _synced(
    live: Mapping[str, Any], contents: Mapping[str, Any], parameters: Set[int]
) -> dict[Path, Any]:
    """The parameters that DDP keeps in step, and the state of torch's optimizers of only those."""
    synced: dict[Path, Any] = {}
    for name, thing in live.items() if parameters else ():
        if isinstance(thing, nn.Module):
            named = bare_parameters(thing).items()
            synced |= {
                (name, k): p for k, p in named if id(p) in parameters and k in contents[name]
            }
        elif _is_torchs_optimizer(thing) and parameters >= set(map(id, parameters_of(thing))):
            synced[name, "state"] = None
    return synced


def _is_torchs_optimizer(thing: Any) -> bool:
    """Only of these is it known that equal gradients give equal state."""
    chain = wrapping_chain(thing) if is_optimizer(thing) else []
    return bool(chain) and (
        type(chain[-1]).__module__.startswith("torch.optim.")
        and getattr(thing, "state", None) is chain[-1].state
    )


def _leaves(contents: Mapping[str, Any], synced: Mapping[Path, Any]) -> Iterator[Leaf]:
    for name, tree in contents.items():
        if (name, "state") in synced and isinstance(tree, dict) and "state" in tree:
            yield Leaf((name, "state"), tree["state"], is_optimizer_state=True)
            for key in tree.keys() - {"state"}:
                yield from leaves(tree[key], (name, key))
        else:
            yield from leaves(tree, (name,))


def _digests(found: Mapping[Path, Leaf], synced: Mapping[Path, Any]) -> dict[Path, _Digest]:
    # A script can still let DDP's replicas drift apart, as local SGD does. A few samples show it.
    trained = [p for p in synced.values() if p is not None and p.requires_grad and is_plain(p)]
    probed = trained[:: max(1, len(trained) // _PROBED)]
    probe = _Digest("synced", checksum([sample_of(each.detach(), _SAMPLE) for each in probed]))
    meshes: dict[int, int] = {}

    def mesh_of(tensor: Any) -> int:
        if id(mesh := tensor.device_mesh) not in meshes:
            meshes[id(mesh)] = checksum(mesh.mesh.tolist())
        return meshes[id(mesh)]

    def digest(path: Path, value: Any) -> _Digest:
        if has_shards(value):
            return _Digest("sharded", [mesh_of(t) for t in tensors_in(value) if is_sharded(t)])
        if path in synced:
            return probe
        if not isinstance(value, torch.Tensor) or not is_plain(value):
            return _Digest("whole", checksum(value))
        if value.dtype is torch.float32 and not value.ndim:  # an optimizer has one for each tensor
            return _Digest("whole", float(value.item()).hex())
        kind = "sample" if value.numel() > _SAMPLE else "whole"
        sample = sample_of(value.detach(), _SAMPLE)
        return _Digest(kind, checksum((tuple(value.shape), str(value.dtype), sample)))

    return {path: digest(path, leaf.value) for path, leaf in found.items()}


def _parameters_among(differing: list[Leaf], live: Mapping[str, Any]) -> list[Path]:
    """A `state_dict` detaches parameters, so their memory tells."""
    if not any(next(tensors_in(leaf.value), None) is not None for leaf in differing):
        return []
    tensors = Members(live).tensors()
    memory = {storage_key(t) for t in tensors if isinstance(t, nn.Parameter) or t.requires_grad}
    return [
        leaf.path
        for leaf in differing
        if any(storage_key(t) in memory or _is_opaque(t) for t in tensors_in(leaf.value))
    ]


def _is_opaque(tensor: torch.Tensor) -> bool:
    """True for a shard or a subclass, whose memory does not show whose it is."""
    return type(tensor) is not torch.Tensor
