"""torch's older `ShardedTensor`, which `get_state_dict` gives for a model under FSDP1."""

import math
import sys
from typing import Any

import torch

from traincore._compat.fsdp1 import Slice

_MODULE = "torch.distributed._shard.sharded_tensor"


def in_use() -> bool:
    return _MODULE in sys.modules and torch.distributed.is_initialized()


def is_sharded_tensor(value: object) -> bool:
    return isinstance(value, sys.modules[_MODULE].ShardedTensor)


def local_rows(tensor: Any) -> tuple[torch.Tensor, Slice]:
    """A view of this rank's rows, and their range in the flattened tensor."""
    shape, shards = tuple(tensor.size()), tensor.local_shards()
    if not shards or not shards[0].tensor.numel():
        return torch.empty(0, dtype=tensor.dtype), Slice(0, 0, shape, (0,))
    rows = shards[0].tensor.detach()
    if len(shards) > 1 or rows.shape[1:] != shape[1:]:
        raise TypeError("it has a ShardedTensor of which a rank holds more than one range of rows")
    start = shards[0].metadata.shard_offsets[0] * math.prod(shape[1:])
    return rows, Slice(start, start + rows.numel(), shape, tuple(rows.shape))
