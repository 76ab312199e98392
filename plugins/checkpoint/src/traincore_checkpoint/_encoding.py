"""Encoding nested state as JSON trees and named tensors, with no pickle.

A value that JSON holds exactly is stored as it is. Any other becomes a list that starts with its
kind. `_decoding` does the reverse.
"""

import base64
import collections
import pathlib
from argparse import Namespace
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from traincore import StateError, TensorParts
from traincore_checkpoint import _own_shards as own_shards
from traincore_checkpoint import _subclasses as subclasses
from traincore_checkpoint._compat import coo_parts, describe_placement, is_dtensor, local_tensor
from traincore_checkpoint._file_tensors import FileTensors
from traincore_checkpoint._meshes import mesh_suffix, why_not_one_block
from traincore_checkpoint._parameters import address_of
from traincore_checkpoint._shared_memory import SharedMemory
from traincore_checkpoint._tensor_file import DTYPE_NAMES, TensorFile

MAX_DEPTH = 64
_HUGE = 1 << 4096  # JSON refuses integers of many thousand digits
PRIMITIVES = frozenset({type(None), bool, int, float, str})
_UNCHECKED = PRIMITIVES - {int}
_MANY = 32  # items; from here on it pays to encode a container by column
_BLOCK = 1024  # items at a time, so that they stay in the processor's cache
SEQUENCES: Mapping[str, Any] = {t.__name__: t for t in (list, tuple, set, frozenset, torch.Size)}
MAPPINGS: Mapping[str, Any] = {
    t.__name__: t for t in (dict, collections.OrderedDict, collections.Counter)
}
NAMESPACES: Mapping[str, Any] = {t.__name__: t for t in (Namespace, SimpleNamespace)}
FROM_TEXT: Mapping[str, Any] = {
    t.__name__: t for t in (torch.device, complex, pathlib.PosixPath, pathlib.PurePosixPath)
}
FACTORIES: Mapping[str, Any] = {
    t.__name__: t for t in (bool, int, float, str, list, dict, set, collections.Counter)
}

KeyPath = tuple[object, ...]
"""The keys and indices that lead from an entry to a value inside it."""


def entry_label(entry: str) -> str:
    """How errors name an entry. The keys of its sharded tensors start with this too."""
    return f"state[{entry!r}]"


class Encoder:
    """Encodes the files of one checkpoint. The files that it returns refer to the live tensors."""

    def __init__(
        self, parameter_addresses: Container[int] = (), *, allow_lazy: bool = False
    ) -> None:
        self.sharded: dict[str, Any] = {}
        """The `DTensor`s, by the keys that the trees use for them."""
        self.sharded_parameters: dict[str, str] = {}
        """The entry for each key of `sharded` that is a parameter."""
        self.parameters: dict[str, Container[str]] = {}
        """For each entry, the names of the parameters in its file."""
        self.features: set[str] = set()
        """The manifest's `FEATURES` that a reader of these files must know."""
        self._parameter_addresses = parameter_addresses
        self._allow_lazy = allow_lazy
        self._shared = SharedMemory()
        self._descriptions: dict[np.dtype[Any], Any] = {}
        self._mesh_suffixes: dict[int, str] = {}
        # The rest describes the file that is being encoded.
        self._entry: str | None = None
        self._label = ""
        self._classes: set[str] | None = None  # those inside the subclass that is being encoded
        self._tensors: FileTensors

    def encode_entry(self, entry: str, value: Any) -> TensorFile:
        file = self._encode_file(entry, entry_label(entry), value)
        self.parameters[entry] = file.parameters
        return file

    def encode_internal(self, value: Any) -> TensorFile:
        return self._encode_file(None, "The state of a plugin or loader, at ", value)

    def encode_rank(self, state: Mapping[str, Any], internal: Any) -> TensorFile:
        """One file for all that is a rank's own. It decodes to the pair of the arguments."""
        self.features.add("rank-files")
        file, trees = self.encode_internal(internal), []
        for entry, value in state.items():
            self._entry, self._label = entry, entry_label(entry)
            trees.append(self._node(value, ()))
        return replace(file, tree=["tuple", [["dict", list(state), trees], file.tree]])

    def record_shared_memory(self) -> None:
        """Add to the trees where each tensor lies in a storage that it shares. Call this last."""
        self._shared.record()

    def _encode_file(self, entry: str | None, label: str, value: Any) -> TensorFile:
        self._entry, self._label = entry, label
        self._tensors = tensors = FileTensors(entry, self._parameter_addresses, self._shared)
        return TensorFile(label, self._node(value, ()), tensors.by_name, tensors.parameters)

    def _node(self, value: Any, path: KeyPath) -> Any:
        kind = type(value)
        if kind in PRIMITIVES and not (kind is int and abs(value) >= _HUGE):
            return value
        if len(path) > MAX_DEPTH:
            raise self._cannot_store(
                path[:8], f"it nests deeper than {MAX_DEPTH}, or contains itself"
            )
        if kind is torch.Tensor:
            return self._tensor(value, path, {})
        name = kind.__name__
        if MAPPINGS.get(name) is kind:
            return [name, *self._items(value, path)]
        if SEQUENCES.get(name) is kind:
            return [name, self._nodes(value, path)]
        if isinstance(value, torch.Tensor):
            return self._tensor_subclass(value, path)
        if kind is collections.deque:
            return [name, self._nodes(value, path), value.maxlen]
        if kind is collections.defaultdict:
            return [name, *self._items(value, path), self._factory(value.default_factory, path)]
        if NAMESPACES.get(name) is kind:
            return [name, *self._items(vars(value), path)]
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, path)
        return self._simple(value, path)

    def _simple(self, value: Any, path: KeyPath) -> Any:
        kind, name = type(value), type(value).__name__
        if kind in (bytes, bytearray):
            return [name, base64.b64encode(value).decode()]
        if kind is int:
            return [name, hex(value)]
        if kind is range:
            return [name, value.start, value.stop, value.step]
        if kind is torch.dtype or FROM_TEXT.get(name) is kind:
            return [name, str(value)]
        if self._classes is None:
            raise self._cannot_store(path, f"it is a {kind.__qualname__}")
        return ["object", self._class(kind, path), *self._items(subclasses.fields_of(value), path)]

    def _nodes(self, values: Any, path: KeyPath, keys: Any = None) -> list[Any]:
        if _UNCHECKED.issuperset(map(type, values)):  # a fast path for large vocabularies
            return list(values)
        keys = range(len(values)) if keys is None else keys
        if len(values) < _MANY or len(path) + 2 > MAX_DEPTH:
            return self._one_by_one(values, path, keys)
        nodes, values, keys = [], list(values), list(keys)
        for start in range(0, len(values), _BLOCK):
            block = values[start : start + _BLOCK], path, keys[start : start + _BLOCK]
            nodes += self._rows(*block) or self._column(*block)
        return nodes

    def _one_by_one(self, values: Any, path: KeyPath, keys: Any, inner: KeyPath = ()) -> list[Any]:
        """Each value lies at `(*path, key, *inner)`."""
        nodes, before, after = [], "%s." * len(path) % path, ".%s" * len(inner) % inner
        has_room, is_nested = len(path) < MAX_DEPTH, bool(path or inner)
        for key, value in zip(keys, values, strict=True):
            kind, node = type(value), None
            if kind is torch.Tensor and has_room:
                node = self._tensors.ordinary_node(value, f"{before}{key}{after}", is_nested)
            is_primitive = kind in _UNCHECKED or (kind is int and abs(value) < _HUGE)
            nodes.append(value if is_primitive else node or self._node(value, (*path, key, *inner)))
        return nodes

    def _column(
        self, values: Sequence[Any], path: KeyPath, keys: Any, inner: KeyPath = ()
    ) -> list[Any]:
        """Like `_one_by_one`, but faster if all are ordinary tensors."""
        if set(map(type, values)) == {torch.Tensor}:
            before, after = "%s." * len(path) % path, ".%s" * len(inner) % inner
            names = [f"{before}{key}{after}" for key in keys]
            if nodes := self._tensors.ordinary_nodes(values, names, bool(path or inner)):
                return nodes
        return self._one_by_one(values, path, keys, inner)

    def _rows(self, rows: list[Any], path: KeyPath, keys: Any) -> list[Any] | None:
        """Encode by column, or return None unless all are containers with the same few keys."""
        kind, *other_kinds = set(map(type, rows))
        if other_kinds or kind not in (tuple, list, dict) or not 0 < len(rows[0]) < _MANY:
            return None
        fields = list(rows[0]) if kind is dict else range(len(rows[0]))
        if kind is dict:
            # Only text keys are sure to be the same if they are equal: 1 equals True.
            is_text = set(map(type, chain.from_iterable(rows))) == {str}
            if not is_text or not all(map(fields.__eq__, map(list, rows))):
                return None
            rows = list(map(dict.values, rows))
        elif set(map(len, rows)) != {len(fields)}:
            return None
        columns = zip(fields, zip(*rows, strict=True), strict=True)
        nodes = [self._column(column, path, keys, (field,)) for field, column in columns]
        start = [kind.__name__, fields] if kind is dict else [kind.__name__]
        return [[*start, list(row)] for row in zip(*nodes, strict=True)]

    def _items(self, mapping: Mapping[Any, Any], path: KeyPath) -> tuple[list[Any], list[Any]]:
        return self._nodes(mapping, path, mapping), self._nodes(mapping.values(), path, mapping)

    def _factory(self, factory: Any, path: KeyPath) -> str | None:
        name = getattr(factory, "__name__", "")
        if factory is not None and FACTORIES.get(name) is not factory:
            raise self._cannot_store(path, "it is a defaultdict whose factory is a function")
        return name or None

    def _array(self, value: Any, path: KeyPath) -> Any:
        if value.dtype.hasobject:
            raise self._cannot_store(path, "it is a NumPy array of Python objects")
        if (description := self._descriptions.get(dtype := value.dtype)) is None:
            description = self._node(np.lib.format.dtype_to_descr(dtype), ())
            self._descriptions[dtype] = description
        if isinstance(value, np.generic):
            return ["numpy_scalar", description, base64.b64encode(value.tobytes()).decode()]
        if dtype.kind in "biufc" and value.flags.carray and value.size:  # a fast path
            data = torch.frombuffer(value, dtype=torch.uint8)
        else:
            array = np.require(value, requirements=["C", "W"]).reshape(-1)
            data = torch.from_numpy(array.view(np.uint8) if array.nbytes else np.empty(0, np.uint8))
        return ["ndarray", description, value.shape, self._store(data, path)]

    def _tensor_subclass(self, tensor: torch.Tensor, path: KeyPath) -> Any:
        if type(tensor) is torch.nn.Parameter:
            return self._tensor(tensor, path, {"parameter": True})
        if is_dtensor(tensor):
            return self._dtensor(tensor, path)
        if isinstance(tensor, subclasses.UnimportedTensor):
            tensor.refuse()
        if parts := TensorParts.of(tensor):
            return self._parts(parts, path)
        if not self._allow_lazy:
            raise self._cannot_store(path, "it is a lazy parameter that no batch has reached")
        return None

    def _parts(self, parts: TensorParts, path: KeyPath) -> Any:
        self.features.add("tensor-subclasses")
        name, data = self._class(parts.cls, path), parts.data
        if data.is_meta:
            node = ["wrapper", str(data.dtype), data.shape, data.stride(), data.requires_grad]
        else:
            node = self._tensor(data, path, {})
        outer, inner = self._classes, set[str]()
        self._classes = inner
        items = self._items(parts.attributes, path)
        self._classes = None if outer is None else outer | inner
        return ["subclass", name, node, *items, sorted(inner)]

    def _class(self, kind: type, path: KeyPath) -> str:
        if reason := subclasses.why_not_storable(kind):
            raise self._cannot_store(path, reason)
        name = subclasses.class_name(kind)
        if self._classes is not None:
            self._classes.add(name)
        return name

    def _tensor(self, tensor: torch.Tensor, path: KeyPath, attributes: dict[str, Any]) -> Any:
        if tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_mkldnn:
            raise self._cannot_store(path, "it is a quantized, nested, meta or MKL-DNN tensor")
        if tensor.requires_grad:
            attributes["requires_grad"] = tensor.is_leaf
            tensor = tensor.detach()
        if tensor.layout is not torch.strided:
            return self._sparse(tensor, path, attributes)
        dtype = tensor.dtype
        is_parameter = (
            "parameter" in attributes
            or attributes.get("requires_grad")
            or tensor.data_ptr() in self._parameter_addresses
        )
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        if tensor.numel():
            self._shared.add([tensor], [tensor.data_ptr()], [attributes])
        if not tensor.is_contiguous():  # fused optimizers need a layout such as channels_last back
            attributes["order"] = sorted(
                range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True
            )
        if dtype not in DTYPE_NAMES:
            attributes |= {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}
            tensor = tensor.contiguous().reshape(-1).view(torch.uint8)
        name = self._store(tensor, path)
        if is_parameter:
            self._tensors.note_parameter(name, dtype)
        return ["tensor", name, attributes]

    def _dtensor(self, tensor: Any, path: KeyPath) -> Any:
        if any(each.is_partial() for each in tensor.placements) or tensor.dtype not in DTYPE_NAMES:
            raise self._cannot_store(path, "it is a DTensor with a pending sum, or of a rare dtype")
        if parts := TensorParts.of(local_tensor(tensor)):
            described = own_shards.describe(tensor, self._where(path))
            return ["own_shard", self._parts(parts, path), described]
        if reason := why_not_one_block(tensor):
            raise StateError(f"{self._where(path)} cannot be stored: {reason}.")
        key = self._label + "".join(f"[{key!a}]" for key in path) + self._mesh_suffix(tensor)
        self.sharded[key] = tensor
        if self._entry is not None and address_of(tensor) in self._parameter_addresses:
            self.sharded_parameters[key] = self._entry
        placements = [describe_placement(each) for each in tensor.placements]
        mesh = tensor.device_mesh.mesh_dim_names
        return ["dtensor", key, str(tensor.dtype), list(tensor.shape), mesh, placements]

    def _mesh_suffix(self, tensor: Any) -> str:
        if id(mesh := tensor.device_mesh) not in self._mesh_suffixes:
            self._mesh_suffixes[id(mesh)] = mesh_suffix(mesh)
        return self._mesh_suffixes[id(mesh)]

    def _sparse(self, tensor: torch.Tensor, path: KeyPath, attributes: dict[str, Any]) -> Any:
        if tensor.layout is torch.sparse_coo:
            parts = coo_parts(tensor)
            attributes["coalesced"] = tensor.is_coalesced()
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        else:
            parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        return [
            "sparse",
            str(tensor.layout),
            list(tensor.shape),
            self._nodes(parts, path),
            attributes,
        ]

    def _store(self, tensor: torch.Tensor, path: KeyPath) -> str:
        """Add a tensor to the file, and return its name there."""
        return self._tensors.add(tensor, tensor.data_ptr(), ".".join(map(str, path)), len(path) > 1)

    def _where(self, path: KeyPath) -> str:
        return self._label + "".join(f"[{key!r}]" for key in path)

    def _cannot_store(self, path: KeyPath, reason: str) -> StateError:
        where = self._where(path)
        return StateError(
            f"{where} cannot be stored: {reason}. Checkpoints hold no code, so use tensors, "
            "arrays, numbers, text, bytes and the built-in containers."
        )
