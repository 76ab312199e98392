"""From nested state to JSON trees and a list of tensors, with no pickle.

A value is itself if JSON has it exactly, and otherwise a list that starts with its kind.
`_decoding` is the way back.
"""

import base64
import collections
import pathlib
from argparse import Namespace
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from traincore import StateError
from traincore_checkpoint._tensor_file import DTYPE_NAMES, TensorFile

MAX_DEPTH = 64
_HUGE = 1 << 4096  # JSON refuses integers of many thousand digits
PRIMITIVES = frozenset({type(None), bool, int, float, str})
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

Path = tuple[object, ...]


def encode(
    entries: Mapping[str, tuple[str, Any]], *, is_trial: bool = False
) -> tuple[dict[str, TensorFile], dict[str, Any]]:
    """Encode each file's value, which comes with the words that name it in an error.

    The files hold the live tensors. Also returns the `DTensor`s, to which the trees refer by key.
    """
    encoder = _Encoder(is_trial)
    files = {file: encoder.encode_file(label, value) for file, (label, value) in entries.items()}
    encoder.note_sharing()
    return files, encoder.sharded


class _Encoder:
    def __init__(self, is_trial: bool) -> None:
        self.sharded: dict[str, Any] = {}
        self._is_trial = is_trial
        self._dense: list[torch.Tensor] = []
        self._dense_facts: list[dict[str, Any]] = []
        self._label = ""
        self._stored: dict[str, torch.Tensor] = {}
        self._names_by_address: dict[int, str] = {}

    def encode_file(self, label: str, value: Any) -> TensorFile:
        self._label, self._stored, self._names_by_address = label, {}, {}
        return TensorFile(label, self._node(value, ()), self._stored)

    def note_sharing(self) -> None:
        """Tell each tensor that shares memory where in that memory it lies."""
        for group, indices in enumerate(_sharing_memory(self._dense)):
            members = [(self._dense[index], self._dense_facts[index]) for index in indices]
            if len({_view(tensor) for tensor, _ in members}) == 1:
                for _, facts in members:
                    facts["same"] = group
                continue
            spans = [_byte_span(tensor) for tensor, _ in members]
            start = min(first for first, _ in spans) // 16 * 16
            size = max(end for _, end in spans) - start
            for (tensor, facts), (first, _) in zip(members, spans, strict=True):
                facts |= {"memory": [group, size, first - start], "stride": tensor.stride()}

    def _node(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in PRIMITIVES and not (kind is int and abs(value) >= _HUGE):
            return value
        if len(path) > MAX_DEPTH:
            raise self._refusal(path[:8], f"it nests deeper than {MAX_DEPTH}, or contains itself")
        if kind is torch.Tensor:
            return self._tensor(value, path, {})
        if isinstance(value, torch.Tensor):
            return self._tensor_subclass(value, path)
        name = kind.__name__
        if MAPPINGS.get(name) is kind:
            return [name, *self._items(value, path)]
        if SEQUENCES.get(name) is kind:
            return [name, self._nodes(value, path)]
        if kind is collections.deque:
            return [name, self._nodes(value, path), value.maxlen]
        if kind is collections.defaultdict:
            return [name, *self._items(value, path), self._factory(value.default_factory, path)]
        if NAMESPACES.get(name) is kind:
            return [name, *self._items(vars(value), path)]
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, path)
        return self._simple(value, path)

    def _simple(self, value: Any, path: Path) -> Any:
        kind, name = type(value), type(value).__name__
        if kind in (bytes, bytearray):
            return [name, base64.b64encode(value).decode()]
        if kind is int:
            return [name, hex(value)]
        if kind is range:
            return [name, value.start, value.stop, value.step]
        if kind is torch.dtype or FROM_TEXT.get(name) is kind:
            return [name, str(value)]
        raise self._refusal(path, f"it is a {kind.__qualname__}")

    def _nodes(self, values: Any, path: Path, keys: Any = None) -> list[Any]:
        if set(map(type, values)) <= PRIMITIVES - {int}:  # a vocabulary, at C speed
            return list(values)
        keys = range(len(values)) if keys is None else keys
        return [
            value if type(value) is int and abs(value) < _HUGE else self._node(value, (*path, key))
            for key, value in zip(keys, values, strict=True)
        ]

    def _items(self, mapping: Mapping[Any, Any], path: Path) -> tuple[list[Any], list[Any]]:
        return self._nodes(mapping, path, mapping), self._nodes(mapping.values(), path, mapping)

    def _factory(self, factory: Any, path: Path) -> str | None:
        name = getattr(factory, "__name__", "")
        if factory is not None and FACTORIES.get(name) is not factory:
            raise self._refusal(path, "it is a defaultdict whose factory is a function")
        return name or None

    def _array(self, value: Any, path: Path) -> Any:
        if value.dtype.hasobject:
            raise self._refusal(path, "it is a NumPy array of Python objects")
        description = self._node(np.lib.format.dtype_to_descr(value.dtype), ())
        if isinstance(value, np.generic):
            return ["numpy_scalar", description, base64.b64encode(value.tobytes()).decode()]
        array = np.require(value, requirements=["C", "W"]).reshape(-1)
        data = torch.from_numpy(array.view(np.uint8) if array.nbytes else np.empty(0, np.uint8))
        return ["ndarray", description, value.shape, self._store(data, path)]

    def _tensor_subclass(self, tensor: torch.Tensor, path: Path) -> Any:
        if type(tensor) is torch.nn.Parameter:
            return self._tensor(tensor, path, {"parameter": True})
        if hasattr(tensor, "device_mesh"):
            return self._dtensor(tensor, path)
        if not isinstance(tensor, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
            raise self._refusal(path, f"it is a {type(tensor).__name__}")
        if not self._is_trial:  # else the first batch will give it a shape
            raise self._refusal(path, "it is a lazy parameter that no batch has reached")
        return None

    def _tensor(self, tensor: torch.Tensor, path: Path, facts: dict[str, Any]) -> Any:
        if tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_mkldnn:
            raise self._refusal(path, "it is a quantized, nested, meta or MKL-DNN tensor")
        if tensor.requires_grad:
            facts["requires_grad"] = tensor.is_leaf
            tensor = tensor.detach()
        if tensor.layout is not torch.strided:
            return self._sparse(tensor, path, facts)
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        if tensor.numel():
            self._dense.append(tensor)
            self._dense_facts.append(facts)
        if not tensor.is_contiguous():  # such as channels_last, which fused optimizers insist on
            facts["order"] = sorted(
                range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True
            )
        if tensor.dtype not in DTYPE_NAMES:
            facts |= {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}
            tensor = tensor.contiguous().reshape(-1).view(torch.uint8)
        return ["tensor", self._store(tensor, path), facts]

    def _dtensor(self, tensor: Any, path: Path) -> Any:
        if any(each.is_partial() for each in tensor.placements) or tensor.dtype not in DTYPE_NAMES:
            raise self._refusal(path, "it is a DTensor with a pending sum, or of a rare dtype")
        key = self._label + "".join(f"[{key!a}]" for key in path)
        self.sharded[key] = tensor.detach()
        placements = [
            [getattr(p, "dim", None), getattr(p, "split_factor", None)] for p in tensor.placements
        ]
        mesh = tensor.device_mesh.mesh_dim_names
        return ["dtensor", key, str(tensor.dtype), list(tensor.shape), mesh, placements]

    def _sparse(self, tensor: torch.Tensor, path: Path, facts: dict[str, Any]) -> Any:
        if tensor.layout is torch.sparse_coo:
            parts = [tensor._indices(), tensor._values()]
            facts["coalesced"] = tensor.is_coalesced()
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        else:
            parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        return ["sparse", str(tensor.layout), list(tensor.shape), self._nodes(parts, path), facts]

    def _store(self, tensor: torch.Tensor, path: Path) -> str:
        stored = self._stored
        # Tied weights are written under each of their keys, so that the file loads on its own.
        if len(path) > 1:
            twin = self._names_by_address.get(tensor.data_ptr())
            if twin and _view(stored[twin]) == _view(tensor):
                return twin
        name = ".".join(map(str, path)) or "value"
        if not name.isascii():
            name = name.encode(errors="backslashreplace").decode()
        while name in stored or name == "__metadata__":
            name += "'"
        stored[name] = tensor
        if len(path) > 1:
            self._names_by_address[tensor.data_ptr()] = name
        return name

    def _refusal(self, path: Path, reason: str) -> StateError:
        where = self._label + "".join(f"[{key!r}]" for key in path)
        return StateError(
            f"{where} cannot be stored: {reason}. Checkpoints hold no code, so use tensors, "
            "arrays, numbers, text, bytes and the built-in containers."
        )


def _sharing_memory(tensors: list[torch.Tensor]) -> list[list[int]]:
    """The indices of each group of tensors that lie in one storage."""
    # Cheaper than asking for each storage, and most tensors are ruled out by it.
    starts = [t.data_ptr() - t.storage_offset() * t.itemsize for t in tensors]
    counts = collections.Counter(starts)
    groups: dict[object, list[int]] = {}
    for index, start in enumerate(starts):
        if counts[start] > 1:
            groups.setdefault((tensors[index].device, start), []).append(index)
    return [indices for indices in groups.values() if len(indices) > 1]


def _view(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _byte_span(tensor: torch.Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return first * tensor.element_size(), (last + 1) * tensor.element_size()
