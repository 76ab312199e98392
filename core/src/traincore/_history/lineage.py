"""Says which records of which attempts make up the history.

Each attempt writes its own journal file, whose first line lists the earlier attempts' records that
it keeps. So a resume drops the records after its checkpoint without changing any file, and they
can still be read from the attempt that logged them.
"""

import json
import re
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from traincore._types.errors import HistoryError

FOLDER = "history"
FORMAT_VERSION = 1
ENDLESS = sys.maxsize  # a record number that stands for "no upper bound"
_FILE_NAME = re.compile(r"attempt-(\d{4,9})\.journal")
_MAX_HEADER = 1 << 22


class Span(NamedTuple):
    """The records of one attempt, from the end of the previous span to number `last` inclusive."""

    attempt: int
    last: int


def journal_file(run_folder: Path, attempt: int) -> Path:
    return run_folder / FOLDER / f"attempt-{attempt:04d}.journal"


def latest_attempt(run_folder: Path) -> int:
    """The newest attempt that has a journal file, or 0."""
    names = (_FILE_NAME.fullmatch(file.name) for file in (run_folder / FOLDER).glob("attempt-*"))
    return max((int(name[1]) for name in names if name), default=0)


def header(inherits: list[Span]) -> bytes:
    """The first line of a journal file."""
    fields = {"format_version": FORMAT_VERSION, "inherits": inherits, "crc": _crc(inherits)}
    return json.dumps(fields).encode() + b"\n"


def lineage(run_folder: Path, attempt: int, until: int = ENDLESS) -> list[Span]:
    """The spans that make up an attempt's history, up to record number `until`."""
    spans: list[Span] = []
    for span in (*_inherited(journal_file(run_folder, attempt)), Span(attempt, ENDLESS)):
        if min(span.last, until) > (spans[-1].last if spans else 0):
            spans.append(Span(span.attempt, min(span.last, until)))
    return spans


def shared_length(one: list[Span], other: list[Span]) -> int:
    """How many records two histories have in common before they diverge."""
    shared = 0
    for ours, theirs in zip(one, other, strict=False):
        if ours.attempt != theirs.attempt:
            break
        shared = min(ours.last, theirs.last)
        if ours.last != theirs.last:
            break
    return shared


def _crc(inherits: list[Span]) -> int:
    return zlib.crc32(json.dumps(inherits).encode())


def _inherited(file: Path) -> list[Span]:
    try:
        with file.open("rb") as stream:
            fields = json.loads(stream.readline(_MAX_HEADER))
        if fields["format_version"] > FORMAT_VERSION:
            raise HistoryError(
                f"{file} has format version {fields['format_version']}, and this traincore reads "
                f"up to {FORMAT_VERSION}. Upgrade traincore."
            )
        inherits = [Span(int(attempt), int(last)) for attempt, last in fields["inherits"]]
        if fields["crc"] != _crc(inherits):
            raise ValueError("wrong checksum")
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise HistoryError(
            f"The first line of {file} cannot be read ({error!r}). "
            "Restore the file, or move it away to go on without the earlier records."
        ) from error
    return inherits
