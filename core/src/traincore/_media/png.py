"""A PNG writer, so that the core needs no imaging library."""

import struct
import zlib

from traincore._media.capture import Array

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by channels: grey, RGB, RGBA
_FILTER_UP = b"\x02"


def encode_png(pixels: Array) -> bytes:
    """Encode uint8 pixels of shape (height, width, channels)."""
    height, width, channels = pixels.shape
    differences = pixels.copy()
    differences[1:] -= pixels[:-1]
    rows = b"".join(_FILTER_UP + row.tobytes() for row in differences)
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    chunks = {b"IHDR": header, b"IDAT": zlib.compress(rows, level=3), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(_chunk(name, body) for name, body in chunks.items())


def _chunk(name: bytes, body: bytes) -> bytes:
    checksum = zlib.crc32(body, zlib.crc32(name))
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", checksum)
