"""What a `DTensor`'s mesh and placements say about which rank writes which block."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from traincore_checkpoint._compat import describe_placement, local_tensor, make_placement


class Block(NamedTuple):
    """A box within a tensor."""

    offsets: torch.Size
    sizes: torch.Size


# Planning each tensor anew takes a third of a save's wait, and a model has few distinct layouts.
_blocks: dict[object, Block] = {}


def mesh_suffix(mesh: Any) -> str:
    """Ends the key of a tensor on a mesh of only some ranks, as a pipeline's stage has.

    Other ranks may hold another tensor under the same name, and nothing says that it is equal.
    """
    if mesh.size() == dist.get_world_size():
        return ""
    ranks = mesh.mesh.flatten().tolist()
    return f"@{min(ranks)}-{max(ranks)}"


def is_first_replica(tensor: Any) -> bool:
    coordinates = tensor.device_mesh.get_coordinate()
    pairs = zip(tensor.placements, coordinates or (), strict=False)
    return coordinates is not None and not any(p.is_replicate() and at for p, at in pairs)


def writer_of(tensor: Any) -> int:
    """The rank that writes this rank's block."""
    if is_first_replica(tensor):
        return dist.get_rank()
    pairs = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return int(tensor.device_mesh.mesh[tuple(0 if p.is_replicate() else at for p, at in pairs)])


def placements_on(mesh: Any, saved: Sequence[Sequence[Any]]) -> list[Any]:
    """Placements like the saved ones. A stride follows the sizes of this mesh."""
    dims = [dim for dim, _ in saved]
    return [
        make_placement(dim, None if stride is None else _later_splits(mesh, dims, index))
        for index, (dim, stride) in enumerate(saved)
    ]


def block_of(tensor: Any) -> Block:
    """The place of this rank's shard in the whole tensor, as torch's planner computes it."""
    mesh = tensor.device_mesh
    key = tensor.shape, tensor.placements, mesh.shape, tuple(mesh.get_coordinate())
    if key not in _blocks:
        from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({"": tensor})
        (item,) = planner.create_local_plan().items
        assert item.tensor_data is not None
        _blocks[key] = Block(item.tensor_data.chunk.offsets, item.tensor_data.chunk.sizes)
    return _blocks[key]


def why_not_one_block(tensor: Any) -> str | None:
    """The planner takes a rank's shard for one block of the tensor, whose place it computes."""
    mesh, described = tensor.device_mesh, list(map(describe_placement, tensor.placements))
    dims = [dim for dim, _ in described]
    for index, (_, stride) in enumerate(described):
        if stride not in (None, 1, _later_splits(mesh, dims, index)):
            return "its shards are strided, and not as FSDP2 over tensor parallelism makes them"
    if mesh.get_coordinate() is None:
        return None
    local, expected = local_tensor(tensor).shape, block_of(tensor).sizes
    if local != expected and (local.numel() or expected.numel()):
        return (
            f"this rank's shard has shape {tuple(local)}, but its placements say {tuple(expected)}"
        )
    return None


def _later_splits(mesh: Any, dims: Sequence[int | None], index: int) -> int:
    """Into how many parts the later dimensions of the mesh split the same one of the tensor."""
    return math.prod(mesh.size(i) for i in range(index + 1, len(dims)) if dims[i] == dims[index])
