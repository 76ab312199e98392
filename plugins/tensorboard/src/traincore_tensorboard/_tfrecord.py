"""The TFRecord format of an event file: each event's length and bytes, both with a checksum.

TensorBoard's own writer reopens the file for every event and computes checksums in pure Python,
which costs about 40 microseconds an event and 0.1 seconds a megabyte.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray

Checksum = TypeVar("Checksum", int, NDArray[np.integer[Any]])

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


def to_tfrecord(payload: bytes) -> bytes:
    return _header(len(payload)) + payload + _checksum(payload)


def rows_to_tfrecords(payloads: NDArray[np.uint8]) -> list[bytes]:
    """As `to_tfrecord`, for each row of a matrix."""
    count, length = payloads.shape
    headers = np.broadcast_to(np.frombuffer(_header(length), np.uint8), (count, _HEADER.size))
    checksums = _masked(np.fromiter(map(crc32c, _rows(payloads)), np.uint32, count))
    return _rows(np.hstack([headers, payloads, checksums.astype("<u4")[:, None].view(np.uint8)]))


def read_tfrecords(path: Path, start: int = 0) -> Iterator[tuple[bytes, int]]:
    """Yield each payload and the offset where it ends, up to the first torn or damaged one."""
    size, end = path.stat().st_size, start
    with path.open("rb") as file:
        file.seek(start)
        while len(head := file.read(_HEADER.size)) == _HEADER.size:
            length = _HEADER.unpack(head)[0]
            end += _HEADER.size + length + _FOOTER.size
            if end > size or head != _header(length):
                return
            payload = file.read(length)
            if file.read(_FOOTER.size) != _checksum(payload):
                return
            yield payload, end


@lru_cache(maxsize=256)
def _header(length: int) -> bytes:
    packed = length.to_bytes(8, "little")
    return packed + _checksum(packed)


def _checksum(data: bytes) -> bytes:
    return _FOOTER.pack(_masked(crc32c(data)))


def _masked(crc: Checksum) -> Checksum:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _rows(matrix: NDArray[np.uint8]) -> list[bytes]:
    rows: list[bytes] = matrix.view(f"V{matrix.shape[1]}").ravel().tolist()
    return rows
