"""Records and hparams as TensorBoard's events."""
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
from traincore import Dashboard, Record
from traincore_tensorboard._frames import framed

_LARGEST_EXACT_INTEGER = 2**53
_COLLAPSING_SPACE = re.compile(r"^ |(?<= ) ", re.MULTILINE)
_MAX_BLANKS = 64
# An event, or None if nothing is shown, and the place in it of each number, by bare name.
_Blank = tuple[Any, list[tuple[str, Any]]]


class RecordEncoder:
    """Makes one event of each record that has values to show, with its own step and time."""

    def __init__(self, dashboard: Dashboard) -> None:
        self._dashboard = dashboard
        # Most steps log the same names. Choosing among them once, and filling the same message in
        # again, takes less than half the time.
        self._blanks: dict[tuple[object, ...], _Blank] = {}

    def encode(self, records: Iterable[Record]) -> bytes:
        payloads, every = [], self._dashboard.every
        for record in records:
            if record.media:
                event = self._with_media(record)
            else:
                values = record.values
                shape = record.phase, record.step % every == 0, *values
                event, slots = self._blanks.get(shape) or self._new_blank(shape, record)
                for name, slot in slots:
                    slot.simple_value = values[name]
            if event is not None:
                event.step, event.wall_time = record.step, record.time
                payloads.append(event.SerializeToString())
        return framed(payloads)

    def _with_media(self, record: Record) -> Any:
        shown = self._dashboard.select(record)
        summaries = [each for tag, value in shown.items() for each in _summarize(tag, value)]
        return Event(summary=Summary(value=summaries)) if summaries else None

    def _new_blank(self, shape: tuple[object, ...], record: Record) -> _Blank:
        event, prefix = Event(), f"{record.phase}/"
        tags = self._dashboard.select(record)
        slots = [(tag.removeprefix(prefix), event.summary.value.add(tag=tag)) for tag in tags]
        if len(self._blanks) >= _MAX_BLANKS:
            self._blanks.clear()
        self._blanks[shape] = event if slots else None, slots
        return self._blanks[shape]


def encode_start(step: int) -> bytes:
    """The top of a file. It has readers forget what earlier files hold from this step on."""
    start = Event(wall_time=time.time(), step=step, session_log={"status": SessionLog.START})
    return _version() + framed([start.SerializeToString()])


def encode_hparams(hparams: Mapping[str, Any], trial: str) -> bytes:
    """A whole file. Its step comes before any start, so that no reader forgets it."""
    flat = {name: _hparam(value) for name, value in traincore.flatten_hparams(hparams).items()}
    event = Event(wall_time=time.time(), step=-1, summary=hparams_pb(flat, trial_id=trial))
    return _version() + framed([event.SerializeToString()])


def _version() -> bytes:
    event = Event(wall_time=time.time(), file_version="brain.Event:2")
    return framed([event.SerializeToString()])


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
