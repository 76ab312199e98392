"""The text of metrics.csv. The header and each row are exactly one line."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, repeat

import orjson  # formats floats as exactly as `repr`, and about four times faster

from traincore import Columns, Record, RecordBatch, escape_cell

_OWN_COLUMNS = ("step", "epoch", "time", "phase")
_MAX_TEMPLATES = 1024
_BATCH = 2000
# A row's format string, and its names in the order of the file's columns.
_Template = tuple[bytes, list[str]]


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
        templates, rows = zip(*map(self._templates_and_rows, records.groups), strict=True)
        numbers = list(chain.from_iterable(records.interleave(rows)))
        text = orjson.dumps(numbers)[1:-1]
        cells = text.split(b",")
        if b"n" in text:  # JSON has only null for NaN and the infinities
            pairs = zip(numbers, cells, strict=True)
            cells = [repr(number).encode() if cell == b"null" else cell for number, cell in pairs]
        return b"".join(records.interleave(templates)) % tuple(cells)

    def _templates_and_rows(
        self, group: Columns
    ) -> tuple[Iterable[bytes], Iterable[tuple[float, ...]]]:
        shape = (group.phase, *group.scalars)
        template, names = self._templates.get(shape) or self._new_template(shape)
        columns = [group.scalars[name] for name in names]
        return repeat(template), zip(group.steps, group.epochs, group.times, *columns, strict=True)

    def _new_template(self, shape: tuple[str, ...]) -> _Template:
        phase, names = shape[0], set(shape[1:])
        in_order = [name for name in self.names if name in names]
        if len(in_order) < len(names):
            raise KeyError(names - set(self.names))
        cells = [b"%b,%b,%b", _cell(phase).replace(b"%", b"%%")]
        cells += [b"%b" if name in names else b"" for name in self.names]
        if len(self._templates) >= _MAX_TEMPLATES:
            self._templates.clear()
        self._templates[shape] = b",".join(cells) + b"\n", in_order
        return self._templates[shape]
