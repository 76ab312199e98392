"""Records and hparams as TensorBoard's events."""
# mypy: disable-error-code="import-untyped"

import html
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb

import traincore
from traincore import Record
from traincore_tensorboard._frames import frame

_LARGEST_EXACT_INTEGER = 2**53
_COLLAPSING_SPACE = re.compile(r"^ |(?<= ) ", re.MULTILINE)


class RecordEncoder:
    """Makes one event of each record, with the record's own step and time."""

    def __init__(self) -> None:
        # Most steps log the same tags, so their message is built once and filled in again.
        self._blank_scalars = lru_cache(maxsize=32)(_blank_scalars)

    def encode(self, record: Record, values: Mapping[str, Any]) -> bytes:
        if record.media:
            event = Event()
            for tag, value in values.items():
                event.summary.value.extend(_summarize(tag, value))
        else:
            event, slots = self._blank_scalars(tuple(values))
            for slot, number in zip(slots, values.values(), strict=True):
                slot.simple_value = number
        event.step = record.step
        event.wall_time = record.time
        return frame(event.SerializeToString())


def encode_start(step: int) -> bytes:
    """The top of a file. It has readers forget what earlier files hold from this step on."""
    start = Event(wall_time=time.time(), step=step, session_log={"status": SessionLog.START})
    return _version() + frame(start.SerializeToString())


def encode_hparams(hparams: Mapping[str, Any], trial: str) -> bytes:
    """A whole file. Its step comes before any start, so that no reader forgets it."""
    flat = {name: _hparam(value) for name, value in traincore.flatten_hparams(hparams).items()}
    event = Event(wall_time=time.time(), step=-1, summary=hparams_pb(flat, trial_id=trial))
    return _version() + frame(event.SerializeToString())


def _version() -> bytes:
    return frame(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())


def _hparam(value: object) -> str | float:
    if isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER:
        return str(value)  # a seed must keep all its digits
    if isinstance(value, str | int | float):
        return value
    return "None" if value is None else json.dumps(value, ensure_ascii=False)


def _blank_scalars(tags: tuple[str, ...]) -> tuple[Any, list[Any]]:
    event = Event()
    return event, [event.summary.value.add(tag=tag) for tag in tags]


def _summarize(tag: str, value: Any) -> Iterator[Any]:
    match value:
        case int() | float():
            yield Summary.Value(tag=tag, simple_value=value)
        case traincore.Image():
            yield Summary.Value(tag=tag, image=_image(value))
        case traincore.Audio():
            yield Summary.Value(tag=tag, audio=_audio(value))
        case traincore.Histogram():
            yield Summary.Value(tag=tag, histo=_histogram(value))
        case traincore.Text():
            yield _html(tag, f"<p>{_escape(value.text)}</p>")
        case traincore.Table():
            head, body = _row("th", value.columns), "".join(_row("td", row) for row in value.rows)
            yield _html(tag, f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")
    # A tag's description is read only once, so captions need a series of their own.
    if isinstance(value, traincore.Image | traincore.Audio) and value.caption:
        yield _html(f"{tag}/caption", f"<p>{_escape(value.caption)}</p>")


def _image(image: "traincore.Image") -> dict[str, Any]:
    return {
        "height": image.height,
        "width": image.width,
        "colorspace": image.channels,
        "encoded_image_string": image.png(),
    }


def _audio(audio: "traincore.Audio") -> dict[str, Any]:
    return {
        "sample_rate": audio.sample_rate,
        "num_channels": audio.channels,
        "length_frames": audio.frames,
        "content_type": "audio/wav",
        "encoded_audio_string": audio.wav(),
    }


def _histogram(histogram: "traincore.Histogram") -> dict[str, Any]:
    buckets = histogram.buckets()
    # Readers take min and max for the outer edges, which would turn empty outer buckets around.
    filled = [index for index, count in enumerate(buckets.counts) if count]
    inner = slice(filled[0], filled[-1] + 1) if filled else slice(0)
    return {
        "min": buckets.min,
        "max": buckets.max,
        "num": buckets.total,
        "sum": buckets.sum,
        "sum_squares": buckets.sum_squares,
        "bucket_limit": buckets.edges[1:][inner],
        "bucket": buckets.counts[inner],
    }


def _html(tag: str, markup: str) -> Any:
    """TensorBoard passes a block of HTML through its Markdown untouched."""
    return text_pb(tag, markup).value[0]


def _row(element: str, cells: Iterable[object]) -> str:
    texts = ("" if cell is None else _escape(str(cell)) for cell in cells)
    return f"<tr>{''.join(f'<{element}>{text}</{element}>' for text in texts)}</tr>"


def _escape(text: str) -> str:
    """Keep lines and indents without `<pre>`, in which long lines would not wrap.

    The result is one line, or Markdown would find code fences in it.
    """
    spaced = _COLLAPSING_SPACE.sub("&nbsp;", html.escape(text, quote=False))
    return "<br>".join(spaced.splitlines())
