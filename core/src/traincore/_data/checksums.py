"""Checksums that tell whether a resumed loader gives the same data. Checkpoints store them."""

import zlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset


def checksum_of_indices(indices: Iterable[Any]) -> int:
    """A checksum of those indices that are whole numbers."""
    whole = (i for i in indices if hasattr(i, "__index__") and getattr(i, "ndim", 0) == 0)
    return zlib.crc32(repr(list(map(int, whole))).encode())


def checksum_of_split(loader: object) -> int | None:
    """A checksum of which samples a loader's `Subset` holds."""
    if not isinstance(loader, DataLoader) or not isinstance(loader.dataset, Subset):
        return None
    return checksum_of_indices(islice(loader.dataset.indices, 256))


def checksum_of_batch(batch: Any, elements: int = 4096, checksum: int = 0, depth: int = 0) -> int:
    """A checksum of the first `elements` of each tensor in a batch, or 0 if none can be read.

    It never waits for a device.
    """
    if type(batch) is torch.Tensor and batch.is_cpu and batch.layout is torch.strided:
        if not batch.is_nested and not batch.is_quantized:
            batch = repr(batch.detach().flatten()[:elements].tolist())
    elif isinstance(batch, np.ndarray) and not batch.dtype.hasobject:
        batch = batch.flat[:elements].tobytes()
    if isinstance(batch, str | bytes):
        batch = batch[: 32 * elements]
    if isinstance(batch, str | bytes | int | float):
        return zlib.crc32(ascii(batch).encode(), checksum)
    if isinstance(batch, Mapping | list | tuple) and depth < 3:
        for item in islice(batch.values() if isinstance(batch, Mapping) else batch, 8):
            checksum = checksum_of_batch(item, elements, checksum, depth + 1)
    return checksum
