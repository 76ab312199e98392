"""Counting NaN and infinite values in raw bytes of any floating-point dtype.

This uses NumPy on the bit patterns. NumPy releases the GIL and stays on one core, whereas torch
would start a pool of threads that competes with training, and has no `isfinite` for most float8s.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch

# With the sign bit cleared, these bits mean infinity, and any larger number means NaN.
_INFINITY_BITS = {
    torch.float64: 0x7FF0_0000_0000_0000,
    torch.float32: 0x7F80_0000,
    torch.bfloat16: 0x7F80,
    torch.float16: 0x7C00,
    torch.float8_e5m2: 0x7C,
}
# These dtypes have no infinity. They are listed by name, as an older torch lacks some.
_NAN_BYTES = {
    "torch.float8_e4m3fn": (0x7F, 0xFF),
    "torch.float8_e4m3fnuz": (0x80,),
    "torch.float8_e5m2fnuz": (0x80,),
    "torch.float8_e8m0fnu": (0xFF,),
}
_CHUNK = 16 << 20  # elements; bounds the temporary arrays


@dataclass
class NonFiniteCounts:
    """How many NaNs and infinities the parameters hold, by entry of the state.

    An entry whose parameters were scanned and are finite is listed with 0.
    """

    nans: Counter[str] = field(default_factory=Counter)
    infinities: Counter[str] = field(default_factory=Counter)

    def scan(self, entry: str, dtype: torch.dtype, data: memoryview) -> None:
        self.add_counted(entry, *count_non_finite(dtype, data))

    def add_counted(self, entry: str, nans: int, infinities: int) -> None:
        self.nans[entry] += nans
        self.infinities[entry] += infinities

    def add(self, other: "NonFiniteCounts") -> None:
        self.nans.update(other.nans)
        self.infinities.update(other.infinities)


def count_non_finite(dtype: torch.dtype, data: memoryview) -> tuple[int, int]:
    """The number of NaNs and of infinities. A complex number counts as its two parts."""
    dtype = dtype.to_real()
    if not len(data) or not dtype.is_floating_point:
        return 0, 0
    bits = np.frombuffer(data, f"u{dtype.itemsize}")
    chunks = [bits[start : start + _CHUNK] for start in range(0, len(bits), _CHUNK)]
    if dtype not in _INFINITY_BITS:
        patterns = _NAN_BYTES.get(str(dtype), ())
        return sum(int(np.count_nonzero(c == nan)) for c in chunks for nan in patterns), 0
    infinity, sign = _INFINITY_BITS[dtype], 1 << (8 * dtype.itemsize - 1)
    # The usual case needs no temporary array: the signed maximum is the positive value that is
    # furthest from zero, and the unsigned maximum is the negative one.
    if bits.view(f"i{dtype.itemsize}").max() < infinity and bits.max() < sign | infinity:
        return 0, 0
    nans = infinities = 0
    for chunk in chunks:
        magnitudes = chunk & (sign - 1)
        nans += int(np.count_nonzero(magnitudes > infinity))
        infinities += int(np.count_nonzero(magnitudes == infinity))
    return nans, infinities
