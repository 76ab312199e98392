"""Each kind of media as the bytes of a file that ordinary programs open."""

import csv
import io
import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import traincore

SUFFIXES = (".png", ".wav", ".csv", ".txt")
_PNG_HEADER_END = 33  # the signature and the IHDR chunk, which must come first


class Encoded(NamedTuple):
    """A file's contents, and the end of its name."""

    suffix: str
    data: bytes


def encode(value: traincore.Media) -> Encoded | None:
    """Returns None for a kind that this plugin does not know."""
    match value:
        case traincore.Image():
            return Encoded(".png", _captioned_png(value.png(), value.caption))
        case traincore.Audio():
            return Encoded(".wav", _captioned_wav(value.wav(), value.caption))
        case traincore.Text():
            return Encoded(".txt", value.text.encode())
        case traincore.Table():
            return Encoded(".csv", _csv([value.columns, *value.rows]))
        case traincore.Histogram():
            edges, counts = value.buckets().edges, value.buckets().counts
            rows = zip(edges, edges[1:], counts, strict=False)
            return Encoded(".csv", _csv([("from", "to", "count"), *rows]))
    return None


def _captioned_png(png: bytes, caption: str | None) -> bytes:
    if not caption:
        return png
    # After the keyword: no compression, no language and no translated keyword.
    kind, body = b"iTXt", b"Description\0\0\0\0\0" + caption.encode()
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    return png[:_PNG_HEADER_END] + chunk + png[_PNG_HEADER_END:]


def _captioned_wav(wav: bytes, caption: str | None) -> bytes:
    if not caption:
        return wav
    title = _riff_chunk(b"INAM", caption.encode() + b"\0")
    return _riff_chunk(b"RIFF", wav[8:] + _riff_chunk(b"LIST", b"INFO" + title))


def _riff_chunk(kind: bytes, body: bytes) -> bytes:
    return kind + struct.pack("<I", len(body)) + body + b"\0" * (len(body) % 2)


def _csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    return traincore.escape_cell(value, multiline=True) if isinstance(value, str) else value
