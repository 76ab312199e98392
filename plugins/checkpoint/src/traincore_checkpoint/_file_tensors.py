"""Naming the tensors of one file, and noting which of them are parameters.

A tensor is ordinary if its node needs no attribute but those of shared memory. Nearly all are, so
they have fast paths: for one tensor, and for many at once.
"""

from collections.abc import Callable, Container, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch

from traincore_checkpoint._shared_memory import SharedMemory, is_same_view
from traincore_checkpoint._tensor_file import DTYPE_NAMES

_REAL_DTYPES = frozenset(dtype for dtype in DTYPE_NAMES if not dtype.is_complex)
_RESERVED = "__metadata__"
_DTYPE = attrgetter("dtype")
_ODD_IF: list[Callable[[torch.Tensor], bool]] = [
    *map(attrgetter, ("requires_grad", "is_nested", "is_meta")),
    torch.Tensor.is_neg,
]


class FileTensors:
    """`is_nested` says that a tensor lies inside a container of the entry, not at its top level."""

    def __init__(
        self, entry: str | None, parameter_addresses: Container[int], shared: SharedMemory
    ) -> None:
        self.by_name: dict[str, torch.Tensor] = {}
        self.parameters: dict[str, tuple[str, torch.dtype]] = {}
        self._entry = entry
        self._parameter_addresses = parameter_addresses
        self._shared = shared
        self._nested_names: dict[int, str] = {}  # by address
        # Parameters of one dtype share a tuple, which spares the garbage collector.
        self._groups = {dtype: (entry or "", dtype) for dtype in DTYPE_NAMES}

    def add(self, tensor: torch.Tensor, address: int, name: str, is_nested: bool) -> str:
        """Add a tensor, and return the name that it got."""
        # A nested tensor that appears twice is stored once. Tied weights at the top level are
        # stored under each key, so that the safetensors library alone can load a model's file.
        earlier = is_nested and self._nested_names.get(address)
        if earlier and is_same_view(self.by_name[earlier], tensor):
            return earlier
        name = name or "value"
        if not name.isascii():
            name = name.encode(errors="backslashreplace").decode()
        while name in self.by_name or name == _RESERVED:
            name += "'"
        self.by_name[name] = tensor
        if is_nested:
            self._nested_names[address] = name
        return name

    def note_parameter(self, name: str, dtype: torch.dtype) -> None:
        if self._entry is not None:
            self.parameters[name] = self._groups.setdefault(dtype, (self._entry, dtype))

    def ordinary_node(self, tensor: torch.Tensor, name: str, is_nested: bool) -> list[Any] | None:
        """Add a tensor and return its node, or return None if it is not ordinary."""
        if not (address := _address_if_ordinary(tensor)):
            return None
        attributes: dict[str, Any] = {}
        self._shared.add([tensor], [address], [attributes])
        name = self.add(tensor, address, name, is_nested)
        if address in self._parameter_addresses:
            self.note_parameter(name, tensor.dtype)
        return ["tensor", name, attributes]

    def ordinary_nodes(
        self, tensors: Sequence[torch.Tensor], names: list[str], is_nested: bool
    ) -> list[Any] | None:
        """Like `ordinary_node` for each, or None if any is not ordinary or needs another name."""
        if not (addresses := _addresses_if_ordinary(tensors)):
            return None
        named = dict(zip(names, tensors, strict=True))
        nested = dict(zip(addresses, names, strict=True)) if is_nested else {}
        if len(named) < len(names) or not self._are_usable(named):
            return None
        if is_nested and (
            len(nested) < len(names) or not self._nested_names.keys().isdisjoint(nested)
        ):
            return None
        self.by_name |= named
        self._nested_names |= nested
        attributes: list[dict[str, Any]] = [{} for _ in names]
        self._shared.add(tensors, addresses, attributes)
        is_parameter = list(map(self._parameter_addresses.__contains__, addresses))
        if self._entry is not None and any(is_parameter):
            groups = map(self._groups.__getitem__, map(_DTYPE, compress(tensors, is_parameter)))
            self.parameters.update(zip(compress(names, is_parameter), groups, strict=True))
        return [["tensor", name, each] for name, each in zip(names, attributes, strict=True)]

    def _are_usable(self, names: dict[str, Any]) -> bool:
        is_special = "" in names or _RESERVED in names or not "".join(names).isascii()
        return not is_special and self.by_name.keys().isdisjoint(names)


def _addresses_if_ordinary(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Like `_address_if_ordinary`, with no Python call for each. Empty unless all are ordinary."""
    if not _REAL_DTYPES.issuperset(map(_DTYPE, tensors)):
        return []
    try:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        is_plain = all(map(torch.Tensor.is_contiguous, tensors))
    except RuntimeError:
        return []
    is_odd = any(any(map(test, tensors)) for test in _ODD_IF)
    return addresses if is_plain and all(addresses) and not is_odd else []


def _address_if_ordinary(tensor: torch.Tensor) -> int:
    """0 unless it is dense, contiguous and not empty, of a common dtype, and needs no gradient."""
    if tensor.dtype not in _REAL_DTYPES or tensor.requires_grad or tensor.is_nested:
        return 0
    try:
        is_plain = tensor.is_contiguous() and not (tensor.is_meta or tensor.is_neg())
        return tensor.data_ptr() if is_plain else 0
    except RuntimeError:  # it is not dense, which would take longer to ask
        return 0
