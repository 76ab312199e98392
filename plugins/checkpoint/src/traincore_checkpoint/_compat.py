"""Everything in this plugin that relies on private or undocumented parts of torch.

Each function has a test that fails when torch changes what it relies on.
"""

from contextlib import suppress
from typing import Any

import torch

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned for every device


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Like `isinstance(tensor, DTensor)`, without the slow import of its module."""
    return hasattr(tensor, "device_mesh")


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a `DTensor`, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def describe_placement(placement: Any) -> list[int | None]:
    """A `DTensor` placement as its sharded dimension and split factor, each None if it has none."""
    return [getattr(placement, "dim", None), getattr(placement, "split_factor", None)]


def make_placement(dim: int | None, split_factor: int | None) -> Any:
    """The inverse of `describe_placement`."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    if dim is None:
        return Replicate()
    return Shard(dim) if split_factor is None else _StridedShard(dim, split_factor=split_factor)


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A sparse COO tensor's indices and values. The public methods refuse an uncoalesced one."""
    return [tensor._indices(), tensor._values()]


def parameters_of_module(module: torch.nn.Module) -> list[torch.Tensor]:
    """Like `parameters()`, but it makes no names and repeats tied ones, which is much faster."""
    layers, seen = list[Any]([module]), {id(module), id(None)}
    for layer in layers:
        for child in layer._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                layers.append(child)
    return [each for layer in layers for each in layer._parameters.values() if each is not None]


def was_written(tensor: torch.Tensor) -> bool:
    """Whether torch may have changed the tensor in place since it was made."""
    return tensor.is_inference() or tensor._version > 0


def pin_memory(buffer: torch.Tensor, device: torch.device) -> bool:
    """Pin a CPU tensor's memory in place, and return whether CUDA accepted it.

    torch's own pinned allocator would round the size up to a power of two.
    """
    return _call_runtime(device, "cudaHostRegister", buffer.data_ptr(), buffer.nbytes, _PORTABLE)


def unpin_memory(buffer: torch.Tensor, device: torch.device) -> None:
    _call_runtime(device, "cudaHostUnregister", buffer.data_ptr())


def _call_runtime(device: torch.device, name: str, *arguments: int) -> bool:
    with torch.cuda.device(device):  # or the call could make a context on GPU 0
        if error := int(getattr(torch.cuda.cudart(), name)(*arguments)):  # type: ignore[no-untyped-call]
            # CUDA keeps the error for the next launch of a kernel, and torch does not bind
            # cudaGetLastError. So a launch of ours collects it.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
    return not error
