"""Which of a rank's state is its own, and so must be saved beside rank 0's.

Data-parallel ranks hold the same weights and optimizer state, but their own buffers, generators
and running totals. Each rank compares checksums with rank 0 and sends only what differs.
"""

import io
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from traincore._ranks.team import Team
from traincore._state.modules import bare_parameters
from traincore._state.trees import copy_tree, has_shards

_SAMPLE = 16

Part = tuple[str, str | None]
"""An entry's name, and for a module, one of its keys."""


def own_parts(team: Team, live: Mapping[str, Any], contents: Mapping[str, Any]) -> dict[Part, Any]:
    """Copies of the parts that differ from rank 0's."""
    parts: dict[Part, Any] = {}
    learnt: set[Part] = set()
    for name, thing in live.items():
        if isinstance(thing, nn.Module):
            parts |= {(name, key): value for key, value in contents[name].items()}
            learnt |= {(name, key) for key in bare_parameters(thing)}
        else:
            parts[name, None] = contents[name]
            learnt |= {(name, None)} if hasattr(thing, "param_groups") else set()
    sums = _checksums(parts, learnt)
    firsts = team.lead("a checkpoint", lambda: sums)
    differing = {part: parts[part] for part in sums if sums[part] != firsts.get(part)}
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


def _checksums(parts: Mapping[Part, Any], learnt: set[Part]) -> dict[Part, int]:
    # Weights that have drifted apart differ almost everywhere, so a sample of each will show it.
    unsharded = {p: v for p, v in parts.items() if not has_shards(v)}
    return {part: _Summer(part in learnt).checksum(value) for part, value in unsharded.items()}


class _Summer(pickle.Pickler):
    """Uses pickle only to walk the structure. The bytes go nowhere but into the checksum."""

    def __init__(self, samples: bool) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output)
        self._samples = samples

    def checksum(self, value: object) -> int:
        self.dump(value)
        return zlib.crc32(self._output.getbuffer())

    def persistent_id(self, thing: object) -> object:
        if not isinstance(thing, torch.Tensor):
            return None
        flat = thing.detach().to_dense().reshape(-1)
        if self._samples:
            flat = flat[:: max(len(flat) // _SAMPLE, 1)]
        dense = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
        return zlib.crc32(dense.view(torch.uint8).numpy().data) if len(dense) else 0
