"""Starting an attempt's event file, so that every reader shows each point once.

TensorBoard's default reader ignores the event that marks a restart, so superseded events are cut
out of the old files. Readers that are already running have seen them, and do need that event. It
drops whole steps, while a resume may cut inside one, so the last kept step moves to the new file.

An event is kept if the history has its record. So after a kill at any point here, or damage to a
file, the next attempt mends what it finds.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

from traincore import Record, SinkInfo
from traincore_tensorboard._frames import read_frames
from traincore_tensorboard._landmarks import Landmark, Trail, intact_landmarks
from traincore_tensorboard._summaries import encode_start

# Readers take files in the order of their names, so these are counted, and not named by the clock.
_FILE_NAME = "events.out.tfevents.{}.traincore"
_DIGITS = 6


class LastStep(NamedTuple):
    """The last step that the files share with the history, and where its events lie."""

    number: int = 0
    """Of its last record that has an event."""
    step: int = 0
    file: int = 0
    start: int = 0
    end: int = 0


def start_file(folder: Path, info: SinkInfo) -> tuple[Path, LastStep, Trail]:
    """Return a new file to append to, and how far the files already go."""
    old = sorted(folder.glob(_FILE_NAME.format("[0-9]" * _DIGITS)))
    notes = info.folder / "landmarks"
    landmarks = intact_landmarks(notes, old, info.cut)
    # One that no event of the history follows is of no use, so the one before is tried.
    while not (last := _find_last_step(old, landmarks[-1], info)).number and landmarks[1:]:
        landmarks.pop()
    if info.time_left() == 0:  # the folder is unlocked, and may be another attempt's by now
        raise TimeoutError("The run ended before its event files were checked.")
    count = int(old[-1].name.split(".")[3]) + 1 if old else 1
    new = folder / _FILE_NAME.format(str(count).zfill(_DIGITS))
    affected = old[last.file :]
    _set_aside(affected, last.end, folder / f"superseded-{count}.tfrecord")
    moved = _read(affected[0], last.start, last.end) if old else b""
    new.write_bytes(encode_start(last.step) + moved)
    # Emptied, and never deleted: a reader whose file is gone does not go on to the next.
    for index, path in enumerate(affected):
        os.truncate(path, 0 if index else last.start)
    return new, last, Trail(notes, [*old, new], landmarks)


def _find_last_step(paths: Sequence[Path], landmark: Landmark, info: SinkInfo) -> LastStep:
    last, history = LastStep(), info.history(after=landmark.number - 1)
    first, offset = landmark.place_in(paths)
    for file, path in enumerate(paths[first:], first):
        end = offset if file == first else 0
        for payload, next_end in read_frames(path, end):
            start, end, event = end, next_end, Event.FromString(payload)
            if not event.summary.value:
                continue
            if not (record := _skip_to_record_of(event, history)):
                return last
            if last.number and (last.file, last.step) == (file, record.step):
                start = last.start
            last = LastStep(record.number, record.step, file, start, end)
        if end < path.stat().st_size:
            break
    return last


def _skip_to_record_of(event: Any, history: Iterator[Record]) -> Record | None:
    step, time, tag = event.step, event.wall_time, event.summary.value[0].tag
    for record in history:
        if record.time == time and record.step == step and tag.startswith(f"{record.phase}/"):
            return record
        if record.step > step:
            break
    return None


def _set_aside(paths: Sequence[Path], offset: int, target: Path) -> None:
    """Copy all from that offset of the first file on. The journal has no media to fall back on."""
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
