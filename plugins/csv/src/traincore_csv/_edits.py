"""Telling a user's changes from what a crash leaves, and keeping the changed file.

A crash leaves a beginning of what the sink was writing, and the journal can say what that was.
Any other file was changed by someone. Nothing is ever read back from it, so it does not matter
how a spreadsheet spelt it.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO

from traincore import TraincoreError, iter_history, warn
from traincore_csv._layout import Layout, new_columns
from traincore_csv._receipt import Receipt

_LONGEST_LINE = 1 << 26
_ROW_START = re.compile(rb"(\d+(,\d*(,[\d.]*(,.*)?)?)?)?")


def continues(file: BinaryIO, run_folder: Path, receipt: Receipt) -> bool:
    """Whether the rest of the file is only rows that were written after the receipt."""
    return _holds_only(file, run_folder, receipt.attempt, receipt.last, Layout(receipt.columns))


def shows_history(file: BinaryIO, run_folder: Path, attempt: int) -> bool:
    """Whether the whole file is a beginning of an attempt's history. Slow, but needs no receipt."""
    file.seek(0)
    header = file.readline(_LONGEST_LINE).rstrip(b"\0")
    names: list[str] = []
    with suppress(TraincoreError):
        names += new_columns(iter_history(run_folder, attempt=attempt), {})
    size = len(header.removesuffix(b"\n")) + 1
    width = bisect_left(range(len(names)), size, key=lambda n: len(Layout(names[:n]).header()))
    layout = Layout(names[:width])
    return layout.header().startswith(header) and _holds_only(file, run_folder, attempt, 0, layout)


def keep_aside(path: Path) -> None:
    names = (path.with_name(f"{path.stem}.edited-{n}{path.suffix}") for n in count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    warn(
        f"{path} is not as traincore left it. It is kept as {kept.name}, "
        f"and a new {path.name} is written from the run's history."
    )


def _holds_only(file: BinaryIO, run_folder: Path, attempt: int, after: int, layout: Layout) -> bool:
    lines = iter(lambda: file.readline(_LONGEST_LINE), b"")
    rows = chain(_rows(run_folder, attempt, after, layout), [b""])
    return all(
        line == row or _is_torn(line, row, layout) for line, row in zip(lines, rows, strict=False)
    )


def _rows(run_folder: Path, attempt: int, after: int, layout: Layout) -> Iterator[bytes]:
    with suppress(KeyError, TraincoreError):  # a row with a new name was not written yet
        for record in iter_history(run_folder, attempt=attempt, after=after):
            yield layout.rows([record])


def _is_torn(line: bytes, row: bytes, layout: Layout) -> bool:
    line = line.rstrip(b"\0")  # a power cut can leave zeros for the last blocks
    if line.endswith(b"\n"):
        return False
    # It can also take the row's record from the journal, and then only the row's shape is known.
    stops_short = line.count(b",") < 3 + len(layout.names)
    return row.startswith(line) or (stops_short and bool(_ROW_START.fullmatch(line)))
