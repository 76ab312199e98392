"""The text of metrics.csv. The header and each row are exactly one line."""

import re
from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from urllib.parse import quote

import orjson  # formats floats as exactly as `repr`, and about four times faster

from traincore import Record

_OWN_COLUMNS = ("step", "epoch", "time", "phase")
_MAX_TEMPLATES = 1024
# A row's format string, and a function that puts a record's numbers in the columns' order.
_Template = tuple[bytes, Callable[[tuple[float, ...]], tuple[float, ...]]]

_FORMULA = re.compile(r"\s*[=+\-@']")
# Control characters, and a semicolon before a formula: in some locales a semicolon starts a cell.
_UNSAFE = r"[\x00-\x1f\x7f-\x9f\u2028\u2029]|;(?=[\s\"]*[=+\-@])"


def _cell(text: str, reserved: Iterable[str] = ()) -> bytes:
    if text in reserved or _FORMULA.match(text) or re.search(_UNSAFE, text):
        text = "'" + re.sub(f"%|{_UNSAFE}", lambda m: quote(m[0]), text)
    if "," in text or '"' in text:
        text = '"' + text.replace('"', '""') + '"'
    return text.encode()


def new_columns(records: Iterable[Record], known: Mapping[str, int]) -> dict[str, int]:
    """The names that are not yet known, each with the number of the first record that has it."""
    found: dict[str, int] = {}
    names = set(known)
    for record in records:
        if not names.issuperset(record.values):
            found |= {name: record.number for name in record.scalars if name not in names}
            names.update(record.scalars)
    return found


class CsvFormatter:
    """Formats the header and the rows for one list of columns."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)
        self._templates: dict[tuple[str, ...], _Template] = {}

    def header(self) -> bytes:
        cells = [*map(str.encode, _OWN_COLUMNS), *(_cell(n, _OWN_COLUMNS) for n in self.names)]
        return b",".join(cells) + b"\n"

    def rows(self, records: Iterable[Record]) -> bytes:
        """The rows of one or more records. Raises `KeyError` if a logged name has no column."""
        templates = []
        numbers: list[float] = []
        for record in records:
            scalars = record.scalars
            shape = (record.phase, *scalars)
            template, in_order = self._templates.get(shape) or self._new_template(shape)
            templates.append(template)
            numbers += in_order((record.step, record.epoch, record.time, *scalars.values()))
        text = orjson.dumps(numbers)[1:-1]
        cells = text.split(b",")
        if b"n" in text:  # JSON has only null for NaN and the infinities
            pairs = zip(numbers, cells, strict=True)
            cells = [repr(number).encode() if cell == b"null" else cell for number, cell in pairs]
        return b"".join(templates) % tuple(cells)

    def _new_template(self, shape: tuple[str, ...]) -> _Template:
        phase, *names = shape
        places = {name: place for place, name in enumerate(names, start=3)}
        order = [places[name] for name in self.names if name in places]
        if len(order) < len(names):
            raise KeyError(set(names) - set(self.names))
        cells = [b"%b,%b,%b", _cell(phase).replace(b"%", b"%%")]
        cells += [b"%b" if name in places else b"" for name in self.names]
        if len(self._templates) >= _MAX_TEMPLATES:
            self._templates.clear()
        self._templates[shape] = b",".join(cells) + b"\n", itemgetter(0, 1, 2, *order)
        return self._templates[shape]
