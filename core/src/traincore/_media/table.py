"""Rows of plain cells under named columns."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from traincore._media.capture import check_size, is_instance
from traincore._media.lazy import Lazy
from traincore._media.text import safe_text
from traincore._types.errors import LogError
from traincore._types.records import Media

Cell: TypeAlias = str | int | float | bool | None
Row: TypeAlias = tuple[Cell, ...]


class Table(Media):
    """A table, from rows, from dicts, from a dict of columns, or from a pandas DataFrame.

    `columns` gives the names if the rows are plain sequences, and otherwise selects among the named
    columns. A cell that is not a number, a string or None becomes a string.
    """

    def __init__(self, rows: Any, *, columns: Iterable[str] | None = None) -> None:
        own_names: list[Any] = []
        if isinstance(rows, Mapping) or is_instance(rows, "pandas", "DataFrame"):
            own_names = _distinct(list(rows))
            rows = _rows_of_columns({name: rows[name] for name in own_names})
        self._nbytes = 0
        captured = [self._capture(row) for row in _items(rows, "rows")]
        names = _distinct(_column_names(columns, own_names, captured))
        cells = [_in_order(row, names, number) for number, row in enumerate(captured)]
        self._columns = tuple(map(str, names))
        self._rows = Lazy(lambda: tuple(tuple(map(_safe_cell, row)) for row in cells))

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns' names, with secrets hidden."""
        return tuple(map(safe_text, self._columns))

    @property
    def rows(self) -> tuple[Row, ...]:
        """Each row's cells in the order of `columns`, with secrets hidden."""
        return self._rows()

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def __repr__(self) -> str:
        return f"<Table of {len(self._columns)} columns>"

    def _capture(self, row: Any) -> dict[Any, Cell] | Row:
        cells = tuple(map(_cell, row.values() if isinstance(row, Mapping) else _items(row, "row")))
        self._nbytes += sys.getsizeof(cells) + sum(map(sys.getsizeof, cells))
        check_size("Table", self._nbytes)
        return dict(zip(row, cells, strict=True)) if isinstance(row, Mapping) else cells


class PreviewTable(Table):
    """One that traincore logs unasked, so nobody needs a warning if no plugin keeps it."""


def _as_python(value: Any) -> Any:
    """A tensor or array as Python lists and numbers. This waits for its device."""
    if not hasattr(value, "tolist"):
        return value
    check_size("Table", getattr(value, "nbytes", 0))
    return value.tolist()


def _items(values: Any, what: str) -> Iterable[Any]:
    items = _as_python(values)
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise LogError(f"A Table's {what} must be a list or tuple, not a {type(items).__name__}.")
    return items


def _distinct(names: list[Any]) -> list[Any]:
    if len(set(map(str, names))) < len(names):
        raise LogError("Two columns of this Table have the same name. Rename one.")
    return names


def _rows_of_columns(table: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    columns = [list(_items(column, "column")) for column in table.values()]
    if len(lengths := set(map(len, columns))) > 1:
        raise LogError(f"A Table's columns must be equally long, not {sorted(lengths)}.")
    return (dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True))


def _column_names(asked: Any, own: list[Any], rows: list[dict[Any, Cell] | Row]) -> list[Any]:
    known = own or list({name: None for row in rows if isinstance(row, dict) for name in row})
    if asked is None:
        return known or list(range(len(rows[0]) if rows else 0))
    names = list(_items(asked, "columns"))
    if known and (unknown := [name for name in names if name not in known]):
        raise LogError(f"This Table has no column {unknown[0]!r}. Choose among {known!r:.200}.")
    return names


def _in_order(row: dict[Any, Cell] | Row, names: list[Any], number: int) -> Row:
    if isinstance(row, dict):
        return tuple(map(row.get, names))
    if len(row) != len(names):
        raise LogError(
            f"Row {number} of this Table has {len(row)} cells for {len(names)} columns. "
            "Fill it with None, or correct columns=."
        )
    return row


def _cell(value: Any) -> Cell:
    if isinstance(value, Media):
        raise LogError(f"A Table's cell cannot hold {type(value).__name__}. Log that by itself.")
    value = _as_python(value)
    return value if value is None or type(value) in (bool, int, float) else str(value)


def _safe_cell(cell: Cell) -> Cell:
    return safe_text(cell) if isinstance(cell, str) else cell
