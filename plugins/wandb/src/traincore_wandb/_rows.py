"""Records as rows of plain data, which can cross to the client's process."""

import html
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import traincore
from traincore_wandb._marks import ATTEMPT, RECORD

STEP, EPOCH = "global_step", "epoch"  # a metric's full name has a slash, so it never takes these
_MAX_KEY_BYTES = 160  # W&B adds a step and a digest to make a file's name
_UNSAFE_IN_PATH = re.compile(r"(?<![^/])\.+(?![^/])|(?<![^/])/|/$|[\x00-\x1f\\]")


class Medium(NamedTuple):
    kind: str
    content: Any
    caption: str | None = None


class Row(NamedTuple):
    number: int
    phase: str
    scalars: dict[str, float]
    media: dict[str, Medium]


def make_row(record: traincore.Record, values: Mapping[str, Any], attempt: int) -> Row:
    scalars = {STEP: record.step, EPOCH: record.epoch, "_timestamp": record.time}
    scalars |= {ATTEMPT: attempt, RECORD: record.number}
    media = {}
    for name, value in values.items():
        if not isinstance(value, traincore.Media):
            scalars[name] = value
        elif medium := _medium(value):
            media[_safe_as_path(name)] = medium
    return Row(record.number, record.phase, scalars, media)


def _medium(value: traincore.Media) -> Medium | None:
    match value:
        case traincore.Image():
            return Medium("image", value.png(), value.caption)
        case traincore.Audio():
            return Medium("audio", value.wav(), value.caption)
        case traincore.Table():
            return Medium("table", (list(value.columns), [list(row) for row in value.rows]))
        case traincore.Text():
            page = f'<pre style="white-space: pre-wrap">{html.escape(value.text)}</pre>'
            return Medium("html", f'<meta charset="utf-8">{page}')
        case traincore.Histogram():
            buckets = value.buckets()
            counts, edges = list(map(int, buckets.counts)), list(map(float, buckets.edges))
            return Medium("histogram", (counts, edges))
    return None


def _safe_as_path(name: str) -> str:
    """W&B makes a path of a medium's key, so one such as `val/../x` has to change."""
    safe = _UNSAFE_IN_PATH.sub("_", name).encode(errors="replace")[:_MAX_KEY_BYTES]
    if (text := safe.decode(errors="ignore")) == name:
        return name
    return f"{text}-{zlib.crc32(name.encode(errors='replace')):08x}"
