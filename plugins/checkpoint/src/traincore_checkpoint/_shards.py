"""Sharded state. Each rank writes its shards to a file of its own, and nothing is gathered.

`torch.distributed.checkpoint` works out which shards a rank holds, and which pieces of the saved
shards it needs on any number of ranks. Its file format is not used, because that has pickled
metadata and no checksums. It is slow to import, so it is imported on use.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from traincore import CheckpointError, DamagedCheckpointError
from traincore_checkpoint._compat import local_tensor, make_placement
from traincore_checkpoint._frozen.loading import FrozenReader
from traincore_checkpoint._reading import OpenCheckpoint
from traincore_checkpoint._tensor_file import TensorFile

SHARD_PREFIX = "traincore.shards-"


def shard_file(rank: int) -> str:
    return f"{SHARD_PREFIX}{rank:05d}.safetensors"


def local_shards(sharded: Mapping[str, Any], parameters: Mapping[str, str]) -> TensorFile:
    """This rank's shards, each with its key and offsets. Only the first replica writes a shard.

    `parameters` gives the entry for each key of `sharded` that is a parameter.
    """
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({key: t for key, t in sharded.items() if _is_first_replica(t)})
    tree, tensors, to_scan = {}, {}, {}
    for index, item in enumerate(planner.create_local_plan().items):
        assert item.tensor_data is not None
        if item.tensor_data.chunk.sizes.numel():
            shard = planner.resolve_data(item)
            assert isinstance(shard, torch.Tensor)
            tensors[str(index)] = shard
            tree[str(index)] = [item.index.fqn, list(item.tensor_data.chunk.offsets)]
            if item.index.fqn in parameters:
                to_scan[str(index)] = parameters[item.index.fqn], shard.dtype
    return TensorFile("The sharded state", tree, tensors, to_scan)


def _is_first_replica(tensor: Any) -> bool:
    coordinates = tensor.device_mesh.get_coordinate()
    pairs = zip(tensor.placements, coordinates or (), strict=False)
    return coordinates is not None and not any(p.is_replicate() and at for p, at in pairs)


class ShardReader:
    """Makes an empty tensor for each sharded one during decoding, and fills them all afterwards."""

    def __init__(
        self,
        checkpoint: OpenCheckpoint,
        reader: FrozenReader,
        meshes: Sequence[Any],
        *,
        is_verified: bool,
    ) -> None:
        self._checkpoint = checkpoint
        self._files = [name for name in checkpoint.manifest.files if name.startswith(SHARD_PREFIX)]
        self._reader = reader
        self._meshes = meshes
        self._is_verified = is_verified
        self._targets: dict[str, torch.Tensor] = {}

    def make_target(
        self, key: str, dtype: torch.dtype, shape: list[int], names: Any, placements: list[Any]
    ) -> torch.Tensor:
        matching = (
            mesh
            for mesh in self._meshes
            if mesh.ndim == len(placements) and list(mesh.mesh_dim_names or ()) == (names or [])
        )
        if (mesh := next(matching, None)) is None:
            self._targets[key] = torch.empty(shape, dtype=dtype)
        else:
            from torch.distributed.tensor import empty

            layout = [make_placement(*each) for each in placements]
            self._targets[key] = empty(shape, dtype=dtype, device_mesh=mesh, placements=layout)
        return self._targets[key]

    def fill_targets(self) -> None:
        if not self._targets:
            return
        # A rank's own file is tried first. It is enough if the number of ranks has not changed.
        own = shard_file(torch.distributed.get_rank()) if self._meshes else None
        for names in ([name for name in self._files if name == own], self._files):
            if not self._is_verified:
                self._checkpoint.verify(names)
            try:
                if self._fill_from(names):
                    return
            except DamagedCheckpointError:
                raise
            except Exception as error:
                raise CheckpointError(
                    f"The shards in {self._checkpoint.path} cannot be read: {error}."
                ) from error
        raise CheckpointError(f"The shards in {self._checkpoint.path} do not cover their tensors.")

    def _fill_from(self, names: list[str]) -> bool:
        """Fill the targets, or return False if these files do not cover them."""
        from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
        from torch.distributed.checkpoint.metadata import (
            ChunkStorageMetadata,
            Metadata,
            TensorProperties,
            TensorStorageMetadata,
        )

        saved = {
            key: TensorStorageMetadata(TensorProperties(target.dtype), target.shape, [])
            for key, target in self._targets.items()
        }
        shards = {}
        for key, offsets, shard in self._shards_in(names):
            saved[key].chunks.append(ChunkStorageMetadata(offsets, shard.shape))
            shards[key, offsets] = shard
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(dict(self._targets), Metadata(dict(saved)))
        pieces = planner.create_local_plan().items
        needed = sum(local_tensor(t).numel() for t in self._targets.values())
        if sum(piece.lengths.numel() for piece in pieces) != needed:
            return False
        for piece in pieces:
            source = shards[piece.storage_index.fqn, piece.storage_index.offset]
            spans = zip(piece.storage_offsets, piece.lengths, strict=True)
            planner.resolve_tensor(piece).copy_(source[tuple(slice(at, at + n) for at, n in spans)])
        return True

    def _shards_in(self, names: list[str]) -> Iterator[tuple[str, Any, torch.Tensor]]:
        """The tensors are mapped, so only the pieces that are copied are read."""
        for name in names:
            rank = int(name.removeprefix(SHARD_PREFIX).partition(".")[0])
            tree, read_tensor = self._reader.open(name, rank=rank)
            for stored, (key, offsets) in tree.items():
                yield key, torch.Size(offsets), read_tensor(stored)
