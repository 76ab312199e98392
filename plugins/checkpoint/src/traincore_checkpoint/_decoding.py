"""Decoding JSON trees and tensors into nested state. It can make only the types listed here."""

import base64
import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from traincore_checkpoint import _subclasses as subclasses
from traincore_checkpoint._encoding import (
    FACTORIES,
    FROM_TEXT,
    MAPPINGS,
    MAX_DEPTH,
    NAMESPACES,
    SEQUENCES,
)
from traincore_checkpoint._own_shards import OwnShards


class Decoder:
    """Decodes the files of one checkpoint, whose tensors may share memory with each other's."""

    def __init__(self, make_sharded: Callable[..., Any], own: OwnShards | None = None) -> None:
        self._make_sharded = make_sharded
        self._own_shards = own or OwnShards()
        self._tied: dict[int, torch.Tensor] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._read: Callable[[str], torch.Tensor]

    def decode(self, tree: Any, read_tensor: Callable[[str], torch.Tensor]) -> Any:
        by_name: dict[str, torch.Tensor] = {}
        self._read = lambda n: by_name[n] if n in by_name else by_name.setdefault(n, read_tensor(n))
        return self._value(tree, 0)

    def _value(self, node: Any, depth: int) -> Any:
        if not isinstance(node, list):
            return node
        if depth > MAX_DEPTH + 4:  # an array's dtype adds a few levels
            raise ValueError("it nests too deeply")

        def values(nodes: list[Any]) -> list[Any]:
            return [self._value(n, depth + 1) if type(n) is list else n for n in nodes]

        def items(keys: list[Any], nodes: list[Any]) -> dict[Any, Any]:
            return dict(zip(values(keys), values(nodes), strict=True))

        match node:
            case ["tensor", name, attributes]:
                return _with_grad_flags(self._dense(self._read(name), attributes), attributes)
            case [kind, keys, nodes] if kind in MAPPINGS:
                return MAPPINGS[kind](items(keys, nodes))
            case [kind, nodes] if kind in SEQUENCES:
                return SEQUENCES[kind](values(nodes))
            case ["deque", nodes, limit]:
                return collections.deque(values(nodes), limit)
            case ["defaultdict", keys, nodes, factory]:
                return collections.defaultdict(factory and FACTORIES[factory], items(keys, nodes))
            case [kind, keys, nodes] if kind in NAMESPACES:
                return NAMESPACES[kind](**items(keys, nodes))
            case ["ndarray", description, shape, name]:
                return _array(
                    self._read(name).numpy().tobytes(), self._value(description, depth + 1), shape
                )
            case ["numpy_scalar", description, text]:
                return _array(base64.b64decode(text), self._value(description, depth + 1), ())[()]
            case ["dtensor", key, dtype, shape, mesh, placements]:
                return self._make_sharded(
                    key, _torch_constant(torch.dtype, dtype), shape, mesh, placements
                )
            case ["own_shard", shard, described]:
                return self._own_shards.unread(self._value(shard, depth + 1), described)
            case ["sparse", layout, shape, parts, attributes]:
                return _with_grad_flags(
                    _sparse(layout, shape, values(parts), attributes), attributes
                )
            case ["subclass", name, data, keys, nodes, classes]:
                data, attributes = self._value(data, depth + 1), items(keys, nodes)
                return subclasses.make_tensor(name, data, attributes, classes)
            case ["object", name, keys, nodes]:
                return subclasses.make_object(name, items(keys, nodes))
        return _simple(node)

    def _dense(self, tensor: torch.Tensor, attributes: dict[str, Any]) -> torch.Tensor:
        if "dtype" in attributes:
            dtype, shape = _torch_constant(torch.dtype, attributes["dtype"]), attributes["shape"]
            tensor = (
                tensor.clone().view(dtype).reshape(shape)
                if len(tensor)
                else torch.empty(shape, dtype=dtype)
            )
        if "memory" in attributes:
            return self._view_of_storage(tensor, attributes["memory"], attributes["stride"])
        if order := attributes.get("order"):
            tensor = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
        return self._tied.setdefault(attributes["same"], tensor) if "same" in attributes else tensor

    def _view_of_storage(
        self, tensor: torch.Tensor, place: list[int], stride: list[int]
    ) -> torch.Tensor:
        """Copy a tensor to its place in the storage that it shared with others, and return that."""
        group, size, offset = place
        if group not in self._storages:
            self._storages[group] = torch.empty(size, dtype=torch.uint8).untyped_storage()
        memory, width = self._storages[group], tensor.element_size()
        elements = torch.empty(0, dtype=tensor.dtype).set_(memory, 0, (len(memory) // width,), (1,))
        view = elements.as_strided(tensor.shape, stride, offset // width)
        # torch refuses to write to an expanded axis, so only its first element is written.
        once = tuple(slice(None if step else 1) for step in stride)
        view[once].copy_(tensor[once])
        return view.detach()


def _simple(node: list[Any]) -> Any:
    match node:
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["bytearray", text]:
            return bytearray(base64.b64decode(text))
        case ["int", text]:
            return int(text, 16)
        case ["range", start, stop, step]:
            return range(start, stop, step)
        case ["dtype", text]:
            return _torch_constant(torch.dtype, text)
        case ["wrapper", dtype, shape, stride, requires_grad]:
            dtype = _torch_constant(torch.dtype, dtype)
            data = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
            return data.requires_grad_(requires_grad)
        case [kind, str(text)] if kind in FROM_TEXT:
            return FROM_TEXT[kind](text)
    raise ValueError(f"it holds a value of the unknown kind {str(node[:1])[:50]}")


def _torch_constant(kind: type, text: str) -> Any:
    found = vars(torch).get(text.removeprefix("torch."))
    if not isinstance(found, kind):
        raise ValueError(f"this torch has no {kind.__name__} {text[:50]}")
    return found


def _array(data: bytes, description: Any, shape: Any) -> Any:
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("it holds an array of objects")
    return np.ndarray(shape, dtype, bytearray(data))


def _sparse(
    layout: str, shape: list[int], parts: list[Any], attributes: dict[str, Any]
) -> torch.Tensor:
    if layout == str(torch.sparse_coo):
        indices, values = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=attributes["coalesced"], check_invariants=True
        )
    outer, inner, values = parts
    return torch.sparse_compressed_tensor(
        outer,
        inner,
        values,
        shape,
        layout=_torch_constant(torch.layout, layout),
        check_invariants=True,
    )


def _with_grad_flags(tensor: torch.Tensor, attributes: dict[str, Any]) -> torch.Tensor:
    requires_grad = attributes.get("requires_grad", False)
    if attributes.get("parameter"):
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.detach().requires_grad_() if requires_grad else tensor
