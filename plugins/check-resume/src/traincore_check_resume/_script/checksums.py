"""Checksums of tensors, of random generators and of a run's whole state."""

import random
from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

# Beyond these, a container gets one checksum in place of one for each part.
_MAX_DEPTH = 4
_MAX_KEYS = 5000
_MAX_ITEMS = 16


def checksum(*parts: Any) -> str:
    """Of text and buffers."""
    hasher = xxhash.xxh3_64()
    for part in parts:
        hasher.update(part.encode(errors="replace") if isinstance(part, str) else part)
        hasher.update(b"\0")
    return hasher.hexdigest()


def tensor_checksum(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "no data"
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # each rank reports its own shard
        tensor = tensor.to_local()
    if tensor.is_nested:
        return checksum(*map(tensor_checksum, tensor.unbind()))
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse(layout=torch.sparse_coo).coalesce()
        return checksum(tensor_checksum(sparse.indices()), tensor_checksum(sparse.values()))
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    flat = tensor.cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    data = flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy()
    return checksum(f"{tensor.dtype} {tensor.shape}", data)


def generator_checksum(generator: Any) -> str:
    """It calls the base class's method, which a subclass cannot change."""
    if issubclass(type(generator), torch.Generator):
        return tensor_checksum(torch.Generator.get_state(generator))
    if issubclass(type(generator), random.Random):
        compiled_base: Any = random.Random.__base__
        return checksum(repr(compiled_base.getstate(generator)))
    if issubclass(type(generator), np.random.RandomState):
        return _tree_checksum(np.random.RandomState.get_state(generator, legacy=False))
    return _tree_checksum(generator.bit_generator.state)


def global_generators() -> dict[str, str]:
    checksums = {
        "torch": tensor_checksum(torch.get_rng_state()),
        "NumPy": _tree_checksum(np.random.get_state(legacy=False)),
        "Python": checksum(repr(random.getstate())),
    }
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        checksums["CUDA"] = tensor_checksum(torch.cuda.get_rng_state())
    return checksums


def state_checksums(state: Mapping[str, Any]) -> dict[str, str]:
    """A checksum of each part, by a name such as `model/0.weight`, after its type.

    A loader is left out, because a resumed one counts its position differently.
    """
    entries = ((name, it) for name, it in state.items() if not isinstance(it, DataLoader))
    return dict(chain.from_iterable(_parts(name, it, 0) for name, it in entries))


def is_on_cpu(state: Mapping[str, Any]) -> bool:
    modules = (it for it in state.values() if isinstance(it, torch.nn.Module))
    return all(parameter.is_cpu for module in modules for parameter in module.parameters())


def _parts(name: str, thing: Any, depth: int) -> Iterator[tuple[str, str]]:
    thing = _contents(thing)
    items: Any = None
    if isinstance(thing, Mapping) and len(thing) <= _MAX_KEYS:
        items = thing.items()
    elif isinstance(thing, list | tuple) and len(thing) <= _MAX_ITEMS:
        items = enumerate(thing)
    if items is None or depth == _MAX_DEPTH:
        is_tensor = isinstance(thing, torch.Tensor | np.ndarray)
        kind = "tensor" if is_tensor else "float" if isinstance(thing, float) else "other"
        yield name, f"{kind} {_tree_checksum(thing)}"
    else:
        for key, item in items:
            yield from _parts(f"{name}/{key}", item, depth + 1)


def _contents(thing: Any) -> Any:
    has_state = hasattr(type(thing), "state_dict") or hasattr(type(thing), "load_state_dict")
    return thing.state_dict() if has_state else thing


def _tree_checksum(thing: Any, ancestors: tuple[int, ...] = ()) -> str:
    """Values that a checkpoint may give back for each other, as a list for a tuple, are equal."""
    if thing is None or isinstance(thing, int | str | bytes | Enum | PurePath | torch.dtype):
        return checksum(repr(thing))
    if isinstance(thing, float | complex | np.generic):
        return checksum(repr(np.asarray(thing).item()))
    if isinstance(thing, torch.Tensor):
        return tensor_checksum(thing)
    if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        return checksum(f"{thing.dtype} {thing.shape}", thing.tobytes())
    if isinstance(thing, GENERATOR_TYPES):
        return generator_checksum(thing)
    if id(thing) in ancestors:
        return "a cycle"
    ancestors, thing = (*ancestors, id(thing)), _contents(thing)
    if isinstance(thing, Mapping | Set):
        items = thing.items() if isinstance(thing, Mapping) else thing
        return checksum(*sorted(_tree_checksum(item, ancestors) for item in items))
    if isinstance(thing, Sequence):
        return checksum(*(_tree_checksum(item, ancestors) for item in thing))
    return type(thing).__name__
