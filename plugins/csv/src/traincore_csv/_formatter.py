"""The text of metrics.csv. The header and each row are exactly one line."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice

import orjson  # formats floats as exactly as `repr`, and about four times faster

from traincore import Columns, Record, RecordBatch, escape_cell

_OWN_COLUMNS = ("step", "epoch", "time", "phase")
_MAX_TEMPLATES = 1024
_BATCH = 2000
# A row's cells, with each fixed stretch of them as one, and the place of each name among them.
_Template = tuple[list[object], dict[str, int]]
_ROW_END = orjson.Fragment(b"\n")


def _cell(text: str, reserved: Iterable[str] = ()) -> bytes:
    text = f"'{text}" if text in reserved else escape_cell(text)
    if "," in text or '"' in text:
        text = '"' + text.replace('"', '""') + '"'
    return text.encode()


def in_batches(records: Iterable[Record]) -> Iterator[RecordBatch]:
    remaining = iter(records)
    while batch := RecordBatch.of(islice(remaining, _BATCH)):
        yield batch


def new_columns(records: RecordBatch, known: Mapping[str, int]) -> dict[str, int]:
    """The names that are not yet known, each with the number of the first record that has it."""
    found: dict[str, int] = {}
    for group in records.groups:
        for name in group.scalars:
            if name not in known:
                found.setdefault(name, group.numbers[0])
    return found


class CsvFormatter:
    """Formats the header and the rows for one list of columns."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)
        self._templates: dict[tuple[str, ...], _Template] = {}

    def header(self) -> bytes:
        cells = [*map(str.encode, _OWN_COLUMNS), *(_cell(n, _OWN_COLUMNS) for n in self.names)]
        return b",".join(cells) + b"\n"

    def rows(self, records: RecordBatch) -> bytes:
        """The rows of one or more records. Raises `KeyError` if a logged name has no column."""
        texts = [self._rows_of(group) for group in records.groups]
        if len(texts) == 1:
            return texts[0]
        return b"".join(records.interleave(text.splitlines(keepends=True) for text in texts))

    def _rows_of(self, group: Columns) -> bytes:
        """A JSON list has commas between its items too, so one call formats all the rows."""
        shape = (group.phase, *group.scalars)
        row, places = self._templates.get(shape) or self._new_template(shape)
        cells, width = row * len(group.steps), len(row)
        cells[0::width], cells[1::width], cells[2::width] = group.steps, group.epochs, group.times
        for name, place in places.items():
            cells[place::width] = group.scalars[name]
        text = orjson.dumps(cells)
        # JSON has only null for NaN and the infinities. One letter is far quicker to search for.
        if b"u" in text and b"null" in text:
            text = orjson.dumps(list(map(_spelled_out, cells)))
        return text[1:-3].replace(b",\n,", b"\n") + b"\n"

    def _new_template(self, shape: tuple[str, ...]) -> _Template:
        phase, names = shape[0], set(shape[1:])
        row: list[object] = [None, None, None, orjson.Fragment(_cell(phase))]
        places = {}
        for is_logged, stretch in groupby(self.names, names.__contains__):
            if not is_logged:
                row.append(orjson.Fragment(b",".join(b"" for _ in stretch)))
                continue
            for name in stretch:
                places[name] = len(row)
                row.append(None)
        if len(places) < len(names):
            raise KeyError(names - set(self.names))
        if len(self._templates) >= _MAX_TEMPLATES:
            self._templates.clear()
        self._templates[shape] = [*row, _ROW_END], places
        return self._templates[shape]


def _spelled_out(cell: object) -> object:
    is_odd = isinstance(cell, float) and not math.isfinite(cell)
    return orjson.Fragment(repr(cell)) if is_odd else cell
