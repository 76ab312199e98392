"""A checksum of a batch of any type, which is equal for equal batches in any process."""

import zlib
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch

_ELEMENTS = 1024
_ITEMS = 32
_DEPTH = 4
_PARTS = 128


def batch_checksum(batch: object) -> int:
    """Sum a sample of the batch. What is on an accelerator counts only by its shape."""
    return _BatchWalker().checksum(batch, _DEPTH)


class _BatchWalker:
    """Visits a bounded number of a batch's parts, and runs none of their own code."""

    def __init__(self) -> None:
        self._parts_left = _PARTS

    def checksum(self, value: Any, depth: int) -> int:
        self._parts_left -= 1
        if (data := _sample_of(value)) is not None:
            return zlib.crc32(data)
        checksum = 0
        for part in _parts_of(value) if depth and self._parts_left > 0 else ():
            checksum = zlib.crc32(self.checksum(part, depth - 1).to_bytes(4), checksum)
        return checksum


def _sample_of(value: Any) -> bytes | None:
    """Bytes that stand for a value with no parts, or None for a container or an object."""
    kind = type(value)  # isinstance would run the code of lazy proxies
    if issubclass(kind, torch.Tensor):
        return _sample_of_tensor(value)
    if issubclass(kind, np.ndarray | np.generic) and not value.dtype.hasobject:
        array = np.asarray(value)
        return array.flat[:: array.size // _ELEMENTS | 1].tobytes()
    if kind in (str, bytes):
        return ascii(value[:_ELEMENTS]).encode()
    if kind in (bool, int, float):
        return hex(value).encode() if kind is int else repr(value).encode()
    return None


def _sample_of_tensor(tensor: torch.Tensor) -> bytes:
    if tensor.is_nested or tensor.is_quantized:
        return b""
    shape = str(tuple(tensor.shape)).encode()
    is_readable = tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()
    if not is_readable or not tensor.numel() or hasattr(tensor, "__tensor_flatten__"):
        return shape
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    rows = plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()
    rows = rows.reshape(-1, plain.itemsize)
    return shape + rows[:: len(rows) // _ELEMENTS | 1].tobytes()


def _parts_of(value: Any) -> list[Any]:
    kind = type(value)
    for sequence in (list, tuple):
        if issubclass(kind, sequence):
            return list(islice(sequence.__iter__(value), _ITEMS))
    if issubclass(kind, type | ModuleType):
        return []
    if not issubclass(kind, dict):
        try:
            value = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return []
    # By key, because a dict that was filled from a set has another order in each process.
    keys = sorted((key for key in dict.keys(value) if type(key) in (str, int)), key=str)
    return [dict.__getitem__(value, key) for key in keys[:_ITEMS]]
