"""Which values any store accepts, and about how much room they take in a checkpoint."""

import math
from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np
import torch

SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
CONTAINER_TYPES = frozenset({list, tuple, set, deque, dict, OrderedDict, Counter, torch.Size})
_MAX_DEPTH = 8
_ITEM_BYTES = 8
_TENSOR_HEADER_BYTES = 128


def stored_size(value: Any, limit: float = math.inf, depth: int = 0) -> float:
    """In bytes. It is infinite for a value that is not plain, or that is larger than `limit`."""
    kind, size = type(value), math.inf
    if kind in SCALAR_TYPES:
        size = _ITEM_BYTES + (len(value) if kind in (str, bytes) else 0)
    elif kind is torch.Tensor:
        size = _TENSOR_HEADER_BYTES + value.nbytes if _is_dense(value) else math.inf
    elif kind is np.ndarray or issubclass(kind, np.generic):
        size = _TENSOR_HEADER_BYTES + value.nbytes if value.dtype.kind in "biufc" else math.inf
    elif kind in CONTAINER_TYPES and depth < _MAX_DEPTH and len(value) * _ITEM_BYTES <= limit:
        size = _ITEM_BYTES
        for item in (*value, *value.values()) if issubclass(kind, dict) else value:
            size += stored_size(item, limit - size, depth + 1)
            if size == math.inf:
                break
    return size if size <= limit else math.inf


def _is_dense(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:  # it has no memory of its own, as one that escaped from `vmap`
        return False
    return not tensor.is_meta
