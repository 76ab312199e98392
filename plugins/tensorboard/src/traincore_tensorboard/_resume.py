"""Starts an attempt's event file, so that every TensorBoard reader shows each point once.

- The default reader ignores `SessionLog.START`, so superseded events are cut out of the old files.
- A reader that is already running has loaded those events, so START is written too.
- START purges whole steps, but a resume can keep part of one. So the last kept step's events move
  to the new file, after START. So do any reports among them, whose steps may be earlier.

An event is kept only if the history has its record. So the next attempt repairs whatever a kill
during this work, or damage to a file, leaves behind.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

from traincore import Record, SinkInfo, split_name
from traincore_tensorboard._index import IndexEntry, IndexWriter, valid_entries
from traincore_tensorboard._summaries import encode_start
from traincore_tensorboard._tfrecord import read_tfrecords

# Readers load files in the order of their names, so the name holds a counter and not the time.
_FILE_NAME = "events.out.tfevents.{}.traincore"
_DIGITS = 6


class LastKeptStep(NamedTuple):
    """The last step that the files share with the history, and where its events are."""

    number: int = 0
    """The number of its last record that has an event."""
    step: int = 0
    file: int = 0
    start: int = 0
    end: int = 0


def start_file(folder: Path, info: SinkInfo) -> tuple[Path, LastKeptStep, IndexWriter]:
    """Return a new event file, the last step that the files already hold, and their index."""
    old = sorted(folder.glob(_FILE_NAME.format("[0-9]" * _DIGITS)))
    index_file = info.folder / "landmarks"
    entries = valid_entries(index_file, old, info.cut)
    # If no event after an entry matches the history, the search starts again one entry earlier.
    while not (last := _find_last_step(old, entries[-1], info)).number and entries[1:]:
        entries.pop()
    if info.time_left() == 0:  # the run is over, so another attempt may own the folder now
        raise TimeoutError("The run ended before its event files were checked.")
    count = int(old[-1].name.split(".")[3]) + 1 if old else 1
    new = folder / _FILE_NAME.format(str(count).zfill(_DIGITS))
    affected = old[last.file :]
    _copy_superseded(affected, last.end, folder / f"superseded-{count}.tfrecord")
    moved = _read(affected[0], last.start, last.end) if old else b""
    new.write_bytes(encode_start(last.step) + moved)
    # Files are truncated and never deleted, because a reader whose file is gone stops reading.
    for index, path in enumerate(affected):
        os.truncate(path, 0 if index else last.start)
    return new, last, IndexWriter(index_file, [*old, new], entries)


def _find_last_step(paths: Sequence[Path], entry: IndexEntry, info: SinkInfo) -> LastKeptStep:
    last, history = LastKeptStep(), info.history(after=entry.number - 1)
    first, offset = entry.locate(paths)
    for file, path in enumerate(paths[first:], first):
        end = offset if file == first else 0
        for payload, next_end in read_tfrecords(path, end):
            start, end, event = end, next_end, Event.FromString(payload)
            if not event.summary.value:
                continue
            if not (record := _skip_to_record_of(event, history)):
                return last
            if last.number and last.file == file and record.step <= last.step:
                start = last.start
            last = LastKeptStep(record.number, max(record.step, last.step), file, start, end)
        if end < path.stat().st_size:
            break
    return last


def _skip_to_record_of(event: Any, history: Iterator[Record]) -> Record | None:
    step, time = event.step, event.wall_time
    phase, _ = split_name(event.summary.value[0].tag)
    for record in history:
        if record.time == time and record.step == step and record.phase == phase:
            return record
    return None


def _copy_superseded(paths: Sequence[Path], offset: int, target: Path) -> None:
    """Copy the events from that offset on, because their media exist nowhere else."""
    for path in paths:
        if path.stat().st_size > offset:
            with path.open("rb") as source, target.open("ab") as copy:
                source.seek(offset)
                shutil.copyfileobj(source, copy)
        offset = 0


def _read(path: Path, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)
