"""Encodes records and hparams as TensorBoard's events."""
# mypy: disable-error-code="import-untyped"

import html
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb

import traincore
from traincore import Dashboard, Record, split_name
from traincore_tensorboard._tfrecord import to_tfrecords

_LARGEST_EXACT_INTEGER = 2**53
_COLLAPSING_SPACE = re.compile(r"^ |(?<= ) ", re.MULTILINE)
_MAX_TEMPLATES = 64
# A reusable event (None if nothing is shown), and each bare name with its value's field there.
_Template = tuple[Any, list[tuple[str, Any]]]


class RecordEncoder:
    """Makes one event of each record that has values to show, with its own step and time."""

    def __init__(self, dashboard: Dashboard) -> None:
        self._dashboard = dashboard
        # Most steps log the same names. Selecting them once and reusing one protobuf message takes
        # less than half the time of building a new one.
        self._templates: dict[tuple[object, ...], _Template] = {}

    def encode(self, records: Iterable[Record]) -> bytes:
        payloads, every = [], self._dashboard.every
        for record in records:
            if record.media:
                event = self._with_media(record)
            else:
                values = record.values
                shape = record.phase, record.step % every == 0, *values
                event, slots = self._templates.get(shape) or self._new_template(shape, record)
                for name, slot in slots:
                    slot.simple_value = values[name]
            if event is not None:
                event.step, event.wall_time = record.step, record.time
                payloads.append(event.SerializeToString())
        return to_tfrecords(payloads)

    def _with_media(self, record: Record) -> Any:
        shown = self._dashboard.select(record)
        summaries = [each for tag, value in shown.items() for each in _summarize(tag, value)]
        return Event(summary=Summary(value=summaries)) if summaries else None

    def _new_template(self, shape: tuple[object, ...], record: Record) -> _Template:
        event = Event()
        tags = self._dashboard.select(record)
        slots = [(split_name(tag)[1], event.summary.value.add(tag=tag)) for tag in tags]
        if len(self._templates) >= _MAX_TEMPLATES:
            self._templates.clear()
        self._templates[shape] = event if slots else None, slots
        return self._templates[shape]


def encode_start(step: int) -> bytes:
    """A file's first events. They make readers drop earlier files' points from this step on."""
    start = Event(wall_time=time.time(), step=step, session_log={"status": SessionLog.START})
    return _version() + to_tfrecords([start.SerializeToString()])


def encode_hparams(hparams: Mapping[str, Any], trial: str) -> bytes:
    """A whole event file. Its step is -1, so that no START event purges it."""
    flat = {name: _hparam(value) for name, value in traincore.flatten_hparams(hparams).items()}
    event = Event(wall_time=time.time(), step=-1, summary=hparams_pb(flat, trial_id=trial))
    return _version() + to_tfrecords([event.SerializeToString()])


def _version() -> bytes:
    event = Event(wall_time=time.time(), file_version="brain.Event:2")
    return to_tfrecords([event.SerializeToString()])


def _hparam(value: object) -> str | float:
    if isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER:
        return str(value)  # a seed must keep all its digits
    if isinstance(value, str | int | float):
        return value
    return "None" if value is None else json.dumps(value, ensure_ascii=False)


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
    # Readers use min and max as the outer edges, so empty outer buckets are left out.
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
    """A text summary of one HTML block, which TensorBoard's Markdown leaves untouched."""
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
