"""How this rank's live state is spread over the ranks."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn

from traincore._compat.fsdp1 import Slice
from traincore._state import entries, flat_shards, row_shards, zero
from traincore._state.checksums import checksum
from traincore._state.first_steps import undoing_first_steps
from traincore._state.trees import is_distributed, is_sharded, tensors_in
from traincore._types.errors import StateError


class Layout:
    """Looks at the state when first asked. That calls `state_dict`, so all ranks ask in step."""

    def __init__(self, state: Mapping[str, Any], contents: Mapping[str, Any] | None = None) -> None:
        self.state = state
        if contents is not None:
            self.contents = dict(contents)

    @cached_property
    def contents(self) -> dict[str, Any]:
        """Without a process group nothing is sharded, and only the modules' keys matter."""
        contents: dict[str, Any] = {}
        for name, thing in self.state.items():
            if isinstance(thing, nn.Module) or (is_distributed() and not entries.is_loader(thing)):
                # Some have no state until they are used or restored.
                with suppress(StateError), undoing_first_steps():
                    contents |= entries.capture({name: thing})
        return contents

    def forget_contents(self) -> None:
        """Call before a restore, so that the tensors which it replaces are freed."""
        vars(self).pop("contents", None)

    @cached_property
    def meshes(self) -> list[Any]:
        """The device meshes over which the state is sharded."""
        tensors = tensors_in(self.contents) if is_distributed() else ()
        sharded: list[Any] = list(filter(is_sharded, tensors))
        return list({id(each.device_mesh): each.device_mesh for each in sharded}.values())

    @cached_property
    def slices(self) -> dict[str, Slice]:
        """The ranges that this rank holds under FSDP1, by names such as `model.head.weight`."""
        if not is_distributed():
            return {}
        return row_shards.slices_in(self.contents) | {
            f"{name}.{key}": held
            for name, thing in self.state.items()
            if isinstance(thing, nn.Module)
            for key, held in flat_shards.slices_of(thing).items()
        }

    @property
    def partitioned(self) -> list[str]:
        """The optimizers that keep each parameter's state on one rank alone."""
        return [name for name, thing in self.state.items() if zero.is_zero(thing)]

    def checksums(self) -> dict[str, int]:
        """For each module, a number that changes if this rank is given another part of it."""
        if not is_distributed():
            return {}
        meshes = {id(mesh): checksum(mesh.mesh.tolist()) for mesh in self.meshes}

        def describe(name: str, value: Any) -> object:
            if isinstance(value, torch.Tensor) and is_sharded(tensor := value):
                return _describe_shard(tensor, meshes)
            return tuple(self.slices.get(name, ()))

        return {
            name: checksum([(k, describe(f"{name}.{k}", v)) for k, v in sorted(contents.items())])
            for name, contents in self.contents.items()
            if isinstance(self.state[name], nn.Module)
        }


def _describe_shard(tensor: Any, meshes: Mapping[int, int]) -> object:
    dimensions = [getattr(each, "dim", None) for each in tensor.placements]
    return meshes[id(tensor.device_mesh)], dimensions
