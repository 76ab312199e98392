"""A `DTensor` whose shard is a tensor subclass, as an 8-bit optimizer has under FSDP2.

Only the subclass knows how its blocks and scales could be split in another way. So the shard is
stored as the rank's own state, and comes back only to the same place in a mesh of the same shape.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from traincore import SavedShards, StateError, warn
from traincore_checkpoint._compat import describe_placement, make_placement


def describe(tensor: Any, where: str) -> dict[str, Any]:
    """All that it takes to make the `DTensor` again from its shard, as JSON."""
    return {
        "where": where,
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()),
        "place": _place_in(tensor.device_mesh),
        "placements": list(map(describe_placement, tensor.placements)),
    }


class OwnShards:
    """Makes the `DTensor`s of one checkpoint again. `meshes` are those of the live state."""

    def __init__(self, meshes: Sequence[Any] = ()) -> None:
        self.has_any = False
        self._meshes = meshes
        self._has_warned = False

    def unread(self, shard: torch.Tensor, saved: dict[str, Any]) -> SavedShards:
        self.has_any = True

        def refuse() -> NoReturn:
            raise StateError(
                f"{saved['where']} cannot be resharded: each rank's shard is a "
                f"{type(shard).__name__}. Build the state on a mesh of shape "
                f"{tuple(saved['place']['mesh'])}, as it was saved. Or take the rest with "
                "traincore.load, and start a run in another folder."
            )

        def read_like(like: Any) -> torch.Tensor | None:
            if not (meshes := self._meshes if like is None else [like.device_mesh]):
                self._warn_of(saved["where"])
                return None
            mesh = next((each for each in meshes if _place_in(each) == saved["place"]), None)
            placements = [make_placement(*each) for each in saved["placements"]]
            if mesh is None or (like is not None and list(like.placements) != placements):
                refuse()
            from torch.distributed.tensor import DTensor

            shape, stride = torch.Size(saved["shape"]), tuple(saved["stride"])
            return DTensor.from_local(shard, mesh, placements, shape=shape, stride=stride)

        return SavedShards(
            key=saved["where"], shape=tuple(saved["shape"]), read_whole=refuse, read_like=read_like
        )

    def _warn_of(self, where: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{where} is sharded as a tensor subclass, whose shards cannot be joined. It and "
                "all like it are None here."
            )


def _place_in(mesh: Any) -> dict[str, list[Any]]:
    return {
        "mesh": list(mesh.shape),
        "names": list(mesh.mesh_dim_names or ()),
        "coordinate": list(mesh.get_coordinate() or ()),
    }
