"""The TFRecord format of an event file: each event's length and bytes, both with a checksum.

TensorBoard's own writer reopens the file for every event and computes checksums in pure Python,
which costs about 40 microseconds an event and 0.1 seconds a megabyte.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path

from google_crc32c import value as crc32c

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


def to_tfrecords(payloads: Sequence[bytes]) -> bytes:
    headers = map(_header, map(len, payloads))
    return b"".join(chain.from_iterable(zip(headers, payloads, _checksums(payloads), strict=True)))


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
            if [file.read(_FOOTER.size)] != _checksums([payload]):
                return
            yield payload, end


@lru_cache(maxsize=256)
def _header(length: int) -> bytes:
    packed = length.to_bytes(8, "little")
    return packed + _checksums([packed])[0]


def _checksums(payloads: Iterable[bytes]) -> list[bytes]:
    return [
        _FOOTER.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
        for crc in map(crc32c, payloads)
    ]
