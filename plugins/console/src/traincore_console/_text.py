"""Formats numbers, tables and users' text, with terminal control characters escaped."""

import re
from collections.abc import Sequence
from unicodedata import combining, east_asian_width

# Control characters, line separators, changes of writing direction, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_LINE = 2000
_LONGEST_CELL = 200


def printable(text: str, limit: int = _LONGEST_LINE) -> str:
    """The text on one line, with unprintable characters as Python escapes."""
    if len(text) > limit:
        text = text[:limit] + "..."
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def encodable(text: str, encoding: str) -> str:
    """The text with Python escapes for the characters that the encoding lacks."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def number(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def width(text: str) -> int:
    """How many of a terminal's columns the text takes."""
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "FW" else 1 for c in text)


def indented(text: str, max_lines: int) -> list[str]:
    lines = re.split(r"\r?\n", text.rstrip("\r\n"), maxsplit=max_lines)
    shown = [f"  {printable(line.expandtabs(4))}" for line in lines[:max_lines]]
    return shown + omitted(sum(rest.count("\n") + 1 for rest in lines[max_lines:]), "line")


def omitted(count: int, noun: str) -> list[str]:
    return [f"  ... and {count} more {noun}{'s' * (count > 1)}"] if count > 0 else []


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(width, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(c + " " * (w - width(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in cells
    ]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return number(value)
    return "" if value is None else printable(str(value), _LONGEST_CELL)
