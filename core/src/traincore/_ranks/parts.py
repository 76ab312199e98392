"""Which of a rank's state is its own, and so must be saved beside rank 0's.

Data-parallel ranks hold the same weights and optimizer state, but their own buffers, generators
and running totals. Each rank compares checksums with rank 0 and sends only what differs.
"""

from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import nn

from traincore._ranks.base import SingleProcess
from traincore._state.checksums import checksum
from traincore._state.modules import bare_parameters
from traincore._state.trees import copy_tree, has_shards

Part = tuple[str, str | None]
"""An entry's name, and for a module, one of its keys."""


def own_parts(
    ranks: SingleProcess, live: Mapping[str, Any], contents: Mapping[str, Any]
) -> dict[Part, Any]:
    """Copies of the parts that differ from rank 0's. What DDP keeps in step is not compared."""
    synced = ranks.ddp.synced_parameters()
    parts: dict[Part, Any] = {}
    for name, thing in live.items():
        if isinstance(thing, nn.Module):
            same = {key for key, each in bare_parameters(thing).items() if id(each) in synced}
            parts |= {(name, k): value for k, value in contents[name].items() if k not in same}
        elif not _optimizes_only(thing, synced):
            parts[name, None] = contents[name]
    sums = {part: checksum(value) for part, value in parts.items() if not has_shards(value)}
    on_rank_zero = ranks.broadcast("a checkpoint", lambda: sums)
    differing = {part: parts[part] for part in sums if sums[part] != on_rank_zero.get(part)}
    copies: dict[Part, Any] = copy_tree(differing)
    return copies


def with_parts(state: Mapping[str, Any], parts: Mapping[Part, Any]) -> dict[str, Any]:
    """Rank 0's state, with another rank's own parts put in."""
    whole = dict(state)
    for name in {name for name, key in parts if key is not None}:
        whole[name] = dict(whole.get(name, {}))
    for (name, key), value in parts.items():
        if key is None:
            whole[name] = value
        else:
            whole[name][key] = value
    return whole


def _optimizes_only(thing: object, parameters: Set[int]) -> bool:
    groups = thing.param_groups if isinstance(thing, torch.optim.Optimizer) else []
    return bool(groups) and all(id(p) in parameters for group in groups for p in group["params"])
