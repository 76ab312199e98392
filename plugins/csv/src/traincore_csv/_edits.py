"""Tells a metrics.csv that a user edited from one that a crash cut short.

A crash leaves a prefix of what the sink was writing, which can be checked against the journal. Any
other contents are an edit. Values are never parsed from the file, so it does not matter how a
spreadsheet formatted them.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count, takewhile
from pathlib import Path
from typing import BinaryIO

from traincore import TraincoreError, iter_history, warn
from traincore_csv._file_state import CsvFileState
from traincore_csv._formatter import CsvFormatter, in_batches

_LONGEST_LINE = 1 << 26
_ROW_START = re.compile(rb"(\d+(,\d*(,[\d.]*(,.*)?)?)?)?")


def has_only_later_rows(file: BinaryIO, run_folder: Path, state: CsvFileState) -> bool:
    """Whether the rest of the file is only rows that were written after `state` was saved."""
    return _holds_only(file, run_folder, state.attempt, state.last, CsvFormatter(state.columns))


def is_prefix_of_history(file: BinaryIO, run_folder: Path, attempt: int) -> bool:
    """Whether the file is a prefix of an attempt's history. Slow, but needs no saved state."""
    file.seek(0)
    header = file.readline(_LONGEST_LINE).rstrip(b"\0")
    names: list[str] = []
    with suppress(TraincoreError):
        history = iter_history(run_folder, attempt=attempt)
        names += dict.fromkeys(chain.from_iterable(record.values for record in history))
    size = len(header.removesuffix(b"\n")) + 1
    width = bisect_left(
        range(len(names)), size, key=lambda n: len(CsvFormatter(names[:n]).header())
    )
    formatter = CsvFormatter(names[:width])
    return formatter.header().startswith(header) and _holds_only(
        file, run_folder, attempt, 0, formatter
    )


def rename_edited(path: Path) -> None:
    """Move the file to the first free name of the form metrics.edited-N.csv, and warn."""
    names = (path.with_name(f"{path.stem}.edited-{n}{path.suffix}") for n in count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    warn(
        f"{path} is not as traincore left it. It is kept as {kept.name}, "
        f"and a new {path.name} is written from the run's history."
    )


def _holds_only(
    file: BinaryIO, run_folder: Path, attempt: int, after: int, formatter: CsvFormatter
) -> bool:
    lines = iter(lambda: file.readline(_LONGEST_LINE), b"")
    rows = chain(_rows(run_folder, attempt, after, formatter), [b""])
    return all(
        line == row or _is_torn(line, row, formatter)
        for line, row in zip(lines, rows, strict=False)
    )


def _rows(run_folder: Path, attempt: int, after: int, formatter: CsvFormatter) -> Iterator[bytes]:
    columns = set(formatter.names)
    with suppress(TraincoreError):
        history = iter_history(run_folder, attempt=attempt, after=after)
        # A row that needs a new column was never written.
        for batch in in_batches(takewhile(lambda row: columns.issuperset(row.values), history)):
            yield from formatter.rows(batch).splitlines(keepends=True)


def _is_torn(line: bytes, row: bytes, formatter: CsvFormatter) -> bool:
    line = line.rstrip(b"\0")  # a power cut can leave zeros for the last blocks
    if line.endswith(b"\n"):
        return False
    # A power cut can also lose the row's record in the journal. Then only its form can be checked.
    stops_short = line.count(b",") < 3 + len(formatter.names)
    return row.startswith(line) or (stops_short and bool(_ROW_START.fullmatch(line)))
