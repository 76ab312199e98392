"""Encodes records and hparams as TensorBoard's events."""
# mypy: disable-error-code="import-untyped"

import html
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, repeat
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb

import traincore
from traincore import Columns, Dashboard, Record, RecordBatch, split_name
from traincore_tensorboard._scalars import scalar_events
from traincore_tensorboard._tfrecord import rows_to_tfrecords, to_tfrecord

_BY_COLUMN_FROM = 8  # records; for fewer, making the arrays costs more than it saves
_LARGEST_EXACT_INTEGER = 2**53
_COLLAPSING_SPACE = re.compile(r"^ |(?<= ) ", re.MULTILINE)


def encode_records(records: RecordBatch, dashboard: Dashboard) -> bytes:
    """An event for each record that has values to show, with its own step and time."""
    events = list(records.interleave(_events(group, dashboard) for group in records.groups))
    for index in records.media:
        events[index] = _event(records[index], dashboard)
    return b"".join(events)


def _events(group: Columns, dashboard: Dashboard) -> Iterable[bytes]:
    """The event of each record's scalars, which is empty if none of them is shown."""
    if len(group.steps) < _BY_COLUMN_FROM:
        return [
            _event(record, dashboard) for record in RecordBatch([group], [0] * len(group.steps))
        ]
    # The first values stand for all, at step 0 because that is never thinned out.
    values = {name: column[0] for name, column in group.scalars.items()}
    if not (tags := tuple(dashboard.select(Record(0, 0, 0, 0.0, group.phase, values)))):
        return repeat(b"")
    columns = [group.scalars[split_name(tag)[1]] for tag in tags]
    if dashboard.every == 1 or group.phase != "train":
        return _events_by_column(tags, group.steps, group.times, *columns)
    is_shown = [step % dashboard.every == 0 for step in group.steps]
    shown = (list(compress(column, is_shown)) for column in (group.steps, group.times, *columns))
    events = _events_by_column(tags, *shown)
    return [next(events) if each else b"" for each in is_shown]


def _events_by_column(tags: tuple[str, ...], *fields: Sequence[Any]) -> Iterator[bytes]:
    steps, times, *columns = fields
    return chain.from_iterable(map(rows_to_tfrecords, scalar_events(tags, steps, times, columns)))


def _event(record: Record, dashboard: Dashboard) -> bytes:
    shown = dashboard.select(record)
    summaries = [each for tag, value in shown.items() for each in _summarize(tag, value)]
    event = Event(wall_time=record.time, step=record.step, summary=Summary(value=summaries))
    return to_tfrecord(event.SerializeToString()) if summaries else b""


def encode_start(step: int) -> bytes:
    """A file's first events. They make readers drop earlier files' points from this step on."""
    start = Event(wall_time=time.time(), step=step, session_log={"status": SessionLog.START})
    return _version() + to_tfrecord(start.SerializeToString())


def encode_hparams(hparams: Mapping[str, Any], trial: str) -> bytes:
    """A whole event file. Its step is -1, so that no START event purges it."""
    flat = {name: _hparam(value) for name, value in traincore.flatten_hparams(hparams).items()}
    event = Event(wall_time=time.time(), step=-1, summary=hparams_pb(flat, trial_id=trial))
    return _version() + to_tfrecord(event.SerializeToString())


def _version() -> bytes:
    event = Event(wall_time=time.time(), file_version="brain.Event:2")
    return to_tfrecord(event.SerializeToString())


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
