"""Rows of plain cells under named columns."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from traincore._errors import LogError
from traincore._media.capture import check_size, is_instance
from traincore._media.lazy import Lazy
from traincore._media.text import shown
from traincore._records import Media

Cell: TypeAlias = str | int | float | bool | None
Row: TypeAlias = tuple[Cell, ...]


class Table(Media):
    """A table, from rows, from dicts, from a dict of columns, or from a pandas DataFrame.

    `columns` names the cells of plain rows, and chooses among those that have names already.
    A cell that is no number, text or None becomes text.
    """

    def __init__(self, rows: Any, *, columns: Iterable[str] | None = None) -> None:
        names = None if columns is None else list(_items(columns, "columns"))
        self._nbytes = 0
        captured = [self._capture(row) for row in _rows(rows)]
        if names is None:
            names = _column_names(rows, captured)
        cells = [_in_order(row, names, number) for number, row in enumerate(captured)]
        self._columns = tuple(map(str, names))
        if len(set(self._columns)) < len(names):
            raise LogError("Two columns of this Table have the same name. Rename one.")
        self._rows = Lazy(lambda: tuple(tuple(map(_shown_cell, row)) for row in cells))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(map(shown, self._columns))

    @property
    def rows(self) -> tuple[Row, ...]:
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


def _items(values: Any, what: str) -> Iterable[Any]:
    if hasattr(values, "tolist"):  # one wait for the device, and not one for each cell
        check_size("Table", getattr(values, "nbytes", 0))
        values = values.tolist()
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise LogError(f"A Table's {what} must be a list or tuple, not a {type(values).__name__}.")
    return values


def _rows(table: Any) -> Iterator[Any]:
    if is_instance(table, "pandas", "DataFrame"):
        if not table.columns.is_unique:
            raise LogError("Two columns of this Table have the same name. Rename one.")
    elif not isinstance(table, Mapping):
        return iter(_items(table, "rows"))
    columns = {name: list(_items(table[name], "column")) for name in table}
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise LogError(f"A Table's columns must be equally long, not {sorted(lengths)}.")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _column_names(table: Any, rows: list[dict[Any, Cell] | Row]) -> list[Any]:
    if isinstance(table, Mapping) or is_instance(table, "pandas", "DataFrame"):
        return list(table)
    named = {name: None for row in rows if isinstance(row, dict) for name in row}
    return list(named or range(len(rows[0]) if rows else 0))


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
    if hasattr(value, "tolist"):
        check_size("Table", getattr(value, "nbytes", 0))
        value = value.tolist()
    return value if value is None or type(value) in (bool, int, float) else str(value)


def _shown_cell(cell: Cell) -> Cell:
    return shown(cell) if isinstance(cell, str) else cell
