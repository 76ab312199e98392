"""Telling whether two pieces of state are the same, without holding both."""

import io
import pickle
import zlib

import torch

from traincore._compat.subclasses import TensorParts

_PART = 1 << 20  # elements that are copied at a time


def checksum(value: object) -> int:
    """Equal for equal values, on whatever device their tensors are."""
    output = io.BytesIO()
    _ChecksumPickler(output).dump(value)
    return zlib.crc32(output.getbuffer())


class _ChecksumPickler(pickle.Pickler):
    """Uses pickle only to walk the structure. The bytes go nowhere but into the checksum."""

    def __init__(self, output: io.BytesIO) -> None:
        super().__init__(output)
        self.fast = True  # or equal values would differ by which of their parts are one object

    def persistent_id(self, thing: object) -> object:
        if not isinstance(thing, torch.Tensor):
            return None
        local = thing.to_local() if hasattr(thing, "to_local") else thing
        if parts := TensorParts.of(local):
            return checksum((None if parts.data.is_meta else parts.data, parts.attributes))
        if isinstance(local, torch.nn.UninitializedParameter) or not local.numel():
            return 0
        crc = 0
        for part in local.detach().to_dense().reshape(-1).split(_PART):
            dense = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)
            crc = zlib.crc32(dense.view(torch.uint8).numpy().data, crc)
        return crc
