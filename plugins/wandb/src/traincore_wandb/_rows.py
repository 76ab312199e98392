"""Records as rows of plain data, which can be pickled for the SDK's process."""

import html
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import traincore
from traincore_wandb._sync_state import ATTEMPT, RECORD

STEP, EPOCH = "global_step", "epoch"  # no metric has these keys, since a full name has a slash
_MAX_KEY_BYTES = 160  # W&B adds a step and a digest to make a file's name
_UNSAFE_IN_PATH = re.compile(r"(?<![^/])\.+(?![^/])|(?<![^/])/|/$|[\x00-\x1f\\]")


class EncodedMedia(NamedTuple):
    """An image, a sound, a table, a text or a histogram, as bytes, lists or HTML."""

    kind: str
    content: Any
    caption: str | None = None


class WandbRow(NamedTuple):
    """One record as W&B is to get it. `number` is the record's place in the history."""

    number: int
    phase: str
    scalars: dict[str, float]
    media: dict[str, EncodedMedia]


def make_row(record: traincore.Record, values: Mapping[str, Any], attempt: int) -> WandbRow:
    scalars = {STEP: record.step, EPOCH: record.epoch, "_timestamp": record.time}
    scalars |= {ATTEMPT: attempt, RECORD: record.number}
    media = {}
    for name, value in values.items():
        if not isinstance(value, traincore.Media):
            scalars[name] = value
        elif encoded := _encode(value):
            media[_safe_as_path(name)] = encoded
    return WandbRow(record.number, record.phase, scalars, media)


def _encode(value: traincore.Media) -> EncodedMedia | None:
    match value:
        case traincore.Image():
            return EncodedMedia("image", value.png(), value.caption)
        case traincore.Audio():
            return EncodedMedia("audio", value.wav(), value.caption)
        case traincore.Table():
            return EncodedMedia("table", (list(value.columns), [list(row) for row in value.rows]))
        case traincore.Text():
            page = f'<pre style="white-space: pre-wrap">{html.escape(value.text)}</pre>'
            return EncodedMedia("html", f'<meta charset="utf-8">{page}')
        case traincore.Histogram():
            buckets = value.buckets()
            counts, edges = list(map(int, buckets.counts)), list(map(float, buckets.edges))
            return EncodedMedia("histogram", (counts, edges))
    return None


def _safe_as_path(name: str) -> str:
    """W&B uses a media key as a file's path, so change a key such as `val/../x`."""
    safe = _UNSAFE_IN_PATH.sub("_", name).encode(errors="replace")[:_MAX_KEY_BYTES]
    if (text := safe.decode(errors="ignore")) == name:
        return name
    return f"{text}-{zlib.crc32(name.encode(errors='replace')):08x}"
