"""Reads a run's history by column, into NumPy arrays, in bounded memory.

Reading a frame only verifies it and notes its shapes. Rows are unpacked when a column that they
hold is asked for, and then for all the frames of a chunk at once: a slow run writes a few records
to a frame, and calling NumPy for each would cost more than the rows.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from traincore._history.frames import PARSE_ERRORS, read_sound
from traincore._history.lineage import journal_file
from traincore._history.reader import JournalReader, spans_of
from traincore._history.rows import RowShape, pack, shapes_and_sizes, unpack
from traincore._types.errors import HistoryError
from traincore._types.names import join_name, split_name
from traincore._types.records import Record

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_CHUNK_BYTES = 4 << 20
_FRAME_OVERHEAD = 200  # bytes of Python objects
_FRAMES_FOR_NUMPY = 30  # a call to NumPy takes as long as walking so many rows in Python
_WORD = 4  # bytes; every row's size is a multiple of it


class Series(NamedTuple):
    """One metric's values in the order of logging, as NumPy arrays of one length."""

    numbers: Array
    """The place in the history of each value's record."""
    steps: Array
    """Each record's step."""
    epochs: Array
    """Each record's epoch."""
    times: Array
    """Each record's time."""
    values: Array
    """int64 if all of them were logged as integers, and otherwise float64."""


class Rows(NamedTuple):
    """Records of one shape."""

    shape: RowShape
    numbers: Array
    fields: Array
    """A structured array with `step`, `epoch`, `time`, and a field for each value."""

    def values(self, name: str) -> Array:
        return self.fields[str(self.shape.names.index(name))]


_Frame: TypeAlias = tuple[bytes, bytes, int, int]
"""The line of shapes, the rows, the first record's number, and the count. A class costs more."""


class HistoryChunk:
    """Some consecutive records of one attempt, whose values are unpacked only when asked for."""

    attempt: int
    """The attempt that logged them."""

    def __init__(self, _attempt: int, _frames: Sequence[_Frame]) -> None:
        self.attempt = _attempt
        self._frames = _frames
        self._alike: dict[bytes, list[_Frame]] = defaultdict(list)
        for frame in _frames:
            self._alike[frame[0]].append(frame)
        self._shapes = {line: shapes_and_sizes(line)[0] for line in self._alike}
        self._unpacked: dict[bytes, list[Rows]] = {}

    @property
    def first(self) -> Record:
        """The first record."""
        return _record(self._frames[0], 0)

    @property
    def last(self) -> Record:
        """The last record."""
        return _record(self._frames[-1], -1)

    @property
    def metrics(self) -> list[str]:
        """The full names that these records hold, in the order of first use."""
        return [join_name(phase, name) for phase, name in self._lines_by_metric]

    def series(self, metric: str) -> Series:
        """The values of a full name. The arrays are empty if these records have none."""
        phase, name = split_name(metric)
        found = [
            (rows.numbers, *(rows.fields[f] for f in ("step", "epoch", "time")), rows.values(name))
            for line in self._lines_by_metric.get((phase, name), ())
            for rows in self._unpack(line)
            if rows.shape.phase == phase and name in rows.shape.names
        ]
        if not found:
            return Series(*(np.empty(0, kind) for kind in "qqqdd"))
        series = Series(*map(np.concatenate, zip(*found, strict=True)))
        if len(found) == 1:
            return series
        order = series.numbers.argsort(kind="stable")
        return Series(*(array[order] for array in series))

    @cached_property
    def _lines_by_metric(self) -> dict[tuple[str, str], dict[bytes, None]]:
        lines: dict[tuple[str, str], dict[bytes, None]] = defaultdict(dict)
        for line, shapes in self._shapes.items():
            for shape in shapes:
                for name in shape.names:
                    lines[shape.phase, name][line] = None
        return lines

    def _unpack(self, line: bytes) -> list[Rows]:
        if line not in self._unpacked:
            self._unpacked[line] = list(_rows_by_shape(self._alike[line]))
        return self._unpacked[line]


def iter_chunks(path: str | os.PathLike[str]) -> Iterator[HistoryChunk]:
    """Yield a run's history in chunks of a few MiB, to read by column, during the run too.

    It is far quicker than `iter_history`, and a metric that is not asked for costs almost nothing.
    """
    folder, after = Path(path), 0
    spans = spans_of(folder)
    reader = JournalReader(folder, spans)
    for span in spans:
        frames, size = [], 0
        for frame in _read_span(reader, journal_file(folder, span.attempt), after, span.last):
            frames.append(frame)
            size += len(frame[1]) + _FRAME_OVERHEAD
            if size >= _CHUNK_BYTES:
                yield HistoryChunk(span.attempt, frames)
                frames, size = [], 0
        if frames:
            yield HistoryChunk(span.attempt, frames)
        after = span.last


def rows_of(chunk: HistoryChunk, is_wanted: Callable[[RowShape], bool]) -> Iterator[Rows]:
    """The chunk's records of the wanted shapes. `is_wanted` sees every shape."""
    for line, shapes in chunk._shapes.items():
        if wanted := set(filter(is_wanted, shapes)):
            yield from (rows for rows in chunk._unpack(line) if rows.shape in wanted)


def _read_span(reader: JournalReader, journal: Path, after: int, last: int) -> Iterator[_Frame]:
    """The quick way as far as all is sound. The reader then skips and reports what is not."""
    with suppress(OSError, *PARSE_ERRORS), journal.open("rb") as file:
        file.readline()  # the lineage, which has been verified
        for first, count, payload in read_sound(file, after + 1, last):
            line, _, rows = payload.partition(b"\n")
            yield _checked(line), rows, first, count
            after += count
    yield from reader.read_frames(after, last, _parse)


def _parse(payload: bytes, numbers: range, wanted: range) -> _Frame:
    if wanted != numbers:  # so that no shape is listed for records that a resume has cut
        payload = pack(unpack(payload, numbers, wanted, skip_train=False).batch())
    line, _, rows = payload.partition(b"\n")
    return _checked(line), rows, wanted.start, len(wanted)


@lru_cache(maxsize=64)
def _checked(line: bytes) -> bytes:
    """Raises if the line is not valid. Frames that are alike get one copy of it."""
    shapes_and_sizes(line)
    return line


def _record(frame: _Frame, index: int) -> Record:
    line, rows, first, count = frame
    numbers = range(first, first + count)
    wanted = range(numbers[index], numbers[index] + 1)
    try:
        return unpack(line + b"\n" + rows, numbers, wanted, skip_train=False).batch()[0]
    except PARSE_ERRORS:
        raise _misfit_error(numbers[0], numbers[-1]) from None


def _misfit_error(first: int, last: int) -> HistoryError:
    return HistoryError(
        f"Records {first} to {last} of the history do not fit their shapes, though their checksums "
        "are right. traincore.history skips such records."
    )


def _rows_by_shape(frames: Sequence[_Frame]) -> Iterator[Rows]:
    """Unpack frames that list the same shapes."""
    shapes, sizes = shapes_and_sizes(frames[0][0])
    data = b"".join([frame[1] for frame in frames])
    firsts, counts = (np.array([frame[field] for frame in frames]) for field in (2, 3))
    numbers = np.arange(counts.sum()) + np.repeat(firsts + counts - counts.cumsum(), counts)
    if len(shapes) == 1 and len(data) == len(numbers) * sizes[0]:
        yield Rows(shapes[0], numbers, np.frombuffer(data, _dtype(shapes[0])))
        return
    words = np.frombuffer(data, "<u4", len(data) // _WORD)
    widths = [size // _WORD for size in sizes]
    starts = _row_starts_by_frame(words, widths, counts, [len(f[1]) // _WORD for f in frames])
    if starts is None:
        starts = _row_starts(words, widths, numbers)
    indices = words[starts]
    for index, shape in enumerate(shapes):
        if (chosen := np.flatnonzero(indices == index)).size:
            count = len(words) - widths[index] + 1
            at_each_word = np.ndarray(count, f"V{sizes[index]}", data, strides=(_WORD,))
            yield Rows(shape, numbers[chosen], at_each_word[starts[chosen]].view(_dtype(shape)))


def _row_starts(words: Array, sizes: list[int], numbers: Array) -> Array:
    """A row begins with its shape's index, which tells where the next begins."""
    indices, end = words.astype(np.uint32, copy=False).data, 0
    try:
        ends = [end := end + sizes[indices[end]] for _ in range(len(numbers))]
    except IndexError:
        end = -1
    if end != len(words):
        raise _misfit_error(numbers[0], numbers[-1])
    return np.fromiter([0, *ends], np.int64, len(ends))


def _row_starts_by_frame(
    words: Array, sizes: list[int], counts: Array, lengths: list[int]
) -> Array | None:
    """Like `_row_starts`, walking all frames at once. None if that is slower, or a row misfits."""
    longest, total = int(counts.max()), int(counts.sum())
    if not len(words) or total < longest * max(_FRAMES_FOR_NUMPY, len(counts) / 4):
        return None
    steps, ends = np.array([*sizes, 0]), np.cumsum(lengths)  # an unknown shape goes nowhere
    places = np.empty((longest + 1, len(counts)), np.int64)
    places[0] = ends - lengths
    for here, after in pairwise(places):
        np.add(here, steps.take(words.take(here, mode="clip"), mode="clip"), out=after)
    frames = np.arange(len(counts))
    if (places[counts, frames] != ends).any() or (places[counts - 1, frames] >= ends).any():
        return None
    starts: Array = places[:-1].T[np.arange(longest) < counts[:, None]]
    return starts


def _dtype(shape: RowShape) -> np.dtype[Any]:
    start = [("shape", "<u4"), ("step", "<i8"), ("epoch", "<i8"), ("time", "<f8")]
    return np.dtype(start + [(str(place), f"<{kind}") for place, kind in enumerate(shape.kinds)])
