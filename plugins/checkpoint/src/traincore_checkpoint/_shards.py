"""Sharded state. Each rank writes its shards to a file of its own, and nothing is gathered.

`torch.distributed.checkpoint` works out which shards a rank holds, and which pieces of the saved
shards it needs on any number of ranks. Its file format is not used, because that has pickled
metadata and no checksums. It is slow to import, so it is imported on use.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from traincore import CheckpointError, DamagedCheckpointError, SavedShards
from traincore_checkpoint._compat import is_dtensor, local_tensor
from traincore_checkpoint._frozen.loading import FrozenReader
from traincore_checkpoint._mapped_files import MappedFiles
from traincore_checkpoint._meshes import (
    block_of,
    is_first_replica,
    mesh_suffix,
    placements_on,
    writer_of,
)
from traincore_checkpoint._reading import OpenCheckpoint
from traincore_checkpoint._tensor_file import TensorFile

SHARD_PREFIX = "traincore.shards-"
RANK_PREFIX = "traincore.rank-"


class _Shard(NamedTuple):
    """One block of a sharded tensor, mapped from a file."""

    file: str
    offsets: torch.Size
    tensor: torch.Tensor


def shard_file(rank: int) -> str:
    return f"{SHARD_PREFIX}{rank:05d}.safetensors"


def rank_file(rank: int) -> str:
    """The file of what is a rank's own, and neither sharded nor as on rank 0."""
    return f"{RANK_PREFIX}{rank:05d}.safetensors"


def is_per_rank(name: str) -> bool:
    return name.startswith((SHARD_PREFIX, RANK_PREFIX))


def local_shards(sharded: Mapping[str, Any], parameters: Mapping[str, str]) -> TensorFile:
    """This rank's shards, each with its key and offsets. Only the first replica writes a shard.

    `parameters` gives the entry for each key of `sharded` that is a parameter.
    """
    tree, tensors, to_scan = {}, {}, {}
    for index, key in enumerate(key for key, each in sharded.items() if is_first_replica(each)):
        if (block := block_of(sharded[key])).sizes.numel():
            shard = tensors[str(index)] = local_tensor(sharded[key]).detach()
            tree[str(index)] = [key, list(block.offsets)]
            if key in parameters:
                to_scan[str(index)] = parameters[key], shard.dtype
    return TensorFile("The sharded state", tree, tensors, to_scan)


class ShardReader:
    """Reads sharded tensors on demand. It verifies a file when it first needs a piece of it."""

    def __init__(
        self,
        checkpoint: OpenCheckpoint,
        reader: FrozenReader,
        meshes: Sequence[Any],
        files: MappedFiles,
    ) -> None:
        self._checkpoint = checkpoint
        self._meshes = {mesh: mesh_suffix(mesh) for mesh in meshes}
        self._reader = reader
        self._files = files
        self._names = [name for name in checkpoint.manifest.files if name.startswith(SHARD_PREFIX)]
        self._shards: dict[str, dict[str, list[_Shard]]] = {}  # by file and key
        self._verified: set[str] = set()

    def unread(
        self, key: str, dtype: torch.dtype, shape: list[int], names: Any, placements: list[Any]
    ) -> SavedShards:
        def read_whole() -> torch.Tensor:
            return self._fill(key, torch.empty(shape, dtype=dtype, device="cpu"))

        def read_like(like: Any) -> torch.Tensor:
            if like is not None:  # on the CPU, since a GPU may have no room for a second state
                return self._fill(key, torch.empty_like(like.detach(), dtype=dtype, device="cpu"))
            if (mesh := self._mesh_like(key, names or [], len(placements))) is None:
                return read_whole()
            from torch.distributed.tensor import empty

            layout = placements_on(mesh, placements)
            return self._fill(key, empty(shape, dtype=dtype, device_mesh=mesh, placements=layout))

        return SavedShards(key=key, shape=tuple(shape), read_whole=read_whole, read_like=read_like)

    def _mesh_like(self, key: str, names: list[str], ndim: int) -> Any:
        """One with the saved dimensions' names, and if possible with the saved ranks."""
        alike = [m for m in self._meshes if (m.ndim, list(m.mesh_dim_names or ())) == (ndim, names)]
        same = (mesh for mesh in alike if key.endswith(f"]{self._meshes[mesh]}"))
        return next(chain(same, alike), None)

    def _fill(self, key: str, target: torch.Tensor) -> torch.Tensor:
        if not local_tensor(target).numel():
            return target
        # One file is enough if the tensor is sharded as it was saved.
        likely = [shard_file(writer_of(target))] if is_dtensor(target) else []
        for names in ([n for n in likely if n in self._checkpoint.manifest.files], self._names):
            if self._fill_from(key, target, [s for n in names for s in self._in(n).get(key, ())]):
                return target
        self._verify(self._names)
        raise CheckpointError(f"The shards in {self._checkpoint.path} do not cover {key}.")

    def _fill_from(self, key: str, target: torch.Tensor, shards: list[_Shard]) -> bool:
        """Returns False if the shards do not cover this rank's part of the target."""
        from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
        from torch.distributed.checkpoint.metadata import (
            ChunkStorageMetadata,
            Metadata,
            TensorProperties,
            TensorStorageMetadata,
        )

        # The first release let replicas on different meshes write the same shard.
        at = {shard.offsets: shard for shard in reversed(shards)}
        if not at or any(len(each) != target.ndim for each in at):
            return False
        chunks = [ChunkStorageMetadata(offsets, each.tensor.shape) for offsets, each in at.items()]
        saved = TensorStorageMetadata(TensorProperties(target.dtype), target.shape, chunks)
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({key: target}, Metadata({key: saved}))
        pieces = planner.create_local_plan().items
        if sum(piece.lengths.numel() for piece in pieces) != local_tensor(target).numel():
            return False
        for piece in pieces:
            assert piece.storage_index.offset is not None
            file, _, source = at[piece.storage_index.offset]
            self._verify([file])
            spans = zip(piece.storage_offsets, piece.lengths, strict=True)
            planner.resolve_tensor(piece).copy_(source[tuple(slice(i, i + n) for i, n in spans)])
            self._files.release(source)
        return True

    def _in(self, name: str) -> dict[str, list[_Shard]]:
        """A file's shards by key. They are mapped, so only its header is read."""
        if name not in self._shards:
            found: dict[str, list[_Shard]] = {}
            try:
                rank = int(name.removeprefix(SHARD_PREFIX).partition(".")[0])
                tree, read_tensor = self._reader.open(name, rank=rank)
                for stored, (key, offsets) in tree.items():
                    shard = _Shard(name, torch.Size(offsets), read_tensor(stored))
                    found.setdefault(key, []).append(shard)
            except DamagedCheckpointError:
                raise
            except Exception as error:
                self._verify([name])
                raise CheckpointError(
                    f"The shards in {self._checkpoint.path} cannot be read: {error}."
                ) from error
            self._shards[name] = found
        return self._shards[name]

    def _verify(self, names: list[str]) -> None:
        if new := [name for name in names if name not in self._verified]:
            self._checkpoint.verify(new)
            self._verified.update(new)
