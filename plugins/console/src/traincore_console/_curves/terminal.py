"""Draws the picture as text, with uniplot."""

import shutil
import string
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import click
import numpy as np
import uniplot

from traincore_console._curves.panels import Array, Panel, Picture, Points
from traincore_console._text import encodable, number, printable, width

_COLORS = ("blue", "yellow", "green", "magenta", "cyan", "red")
_LETTERS = "*ox+#@" + string.ascii_uppercase + string.digits
_TO_ASCII = str.maketrans(dict(zip("┌┐└┘─│±", [*"++++-|", "+/-"], strict=True)))
_HEIGHT = 13
_MARGIN = 1e-3  # a point on the very edge would be left out
_NARROWEST, _WIDEST = 40, 120
_Y_LABELS = 14  # columns


class _Pen(NamedTuple):
    color: str
    letter: str


class _Stroke(NamedTuple):
    points: Points
    pen: _Pen
    is_line: bool


def draw(picture: Picture, *, has_colors: bool, encoding: str) -> str:
    """Fine dots where colours can tell the curves apart, and otherwise a letter for each."""
    columns = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST)
    pens = dict(zip(picture.labels, map(_Pen, cycle(_COLORS), cycle(_LETTERS)), strict=False))
    is_unicode = encoding.lower().startswith("utf")
    has_dots = is_unicode and len(pens) <= (len(_COLORS) if has_colors else 1)
    lines = []
    for panel in picture.panels:
        lines += [*_panel(panel, picture, pens, columns, has_dots), ""]
    entries = [
        f"{click.style('━━' if has_dots else pen.letter, fg=pen.color)} {printable(label)}"
        for label, pen in pens.items()
    ]
    lines += _wrapped(entries, columns)
    if picture.group_sizes:
        lines.append(f"Lines and dots: {picture.band_text}")
    elif any(panel.smoothing for panel in picture.panels):
        lines.append("Dots: spikes and extremes before smoothing")
    text = "\n".join(lines)
    return text if is_unicode else encodable(text.translate(_TO_ASCII), encoding)


def _panel(
    panel: Panel, picture: Picture, pens: Mapping[str, _Pen], columns: int, has_dots: bool
) -> Iterator[str]:
    smoothed = f", smoothed ({panel.smoothing:g})" if panel.smoothing else ""
    name = click.style(printable(panel.name), bold=True)
    yield f"{name} by {printable(picture.x_label)}{smoothed}"
    strokes = sorted(_strokes(panel, pens), key=lambda stroke: stroke.is_line)
    is_log = picture.log_y and any((stroke.points.y > 0).any() for stroke in strokes)
    strokes = [s._replace(points=s.points.where(_is_drawable(s.points, is_log))) for s in strokes]
    if strokes := [stroke for stroke in strokes if stroke.points.x.size]:
        yield from _chart(strokes, columns - _Y_LABELS, has_dots, is_log)
    for label, curve in panel.curves.items():
        if curve.non_finite.size:
            yield f"{printable(label)}: not finite, first at {number(float(curve.non_finite[0]))}"
        if curve.is_partial is not None and curve.is_partial.any():
            whole = curve.line.x[~curve.is_partial]
            span = (
                f"only from {number(whole[0])} to {number(whole[-1])}" if whole.size else "nowhere"
            )
            yield f"{printable(label)}: all its runs count {span}"


def _chart(strokes: Sequence[_Stroke], columns: int, has_dots: bool, is_log: bool) -> Iterator[str]:
    """The axes are labelled here, as uniplot would round a tick at 0.0025 to 0.003."""
    xs, ys = zip(*(stroke.points for stroke in strokes), strict=True)
    left, right = min(map(np.min, xs)), max(map(np.max, xs))
    low, high = min(map(np.min, ys)), max(map(np.max, ys))
    top, *rows, bottom = uniplot.plot_to_string(
        xs=[_fractions(x, left, right) for x in xs],
        ys=[_fractions(*map(np.log if is_log else np.asarray, (y, low, high))) for y in ys],
        **dict.fromkeys(("x_min", "y_min"), -_MARGIN),
        **dict.fromkeys(("x_max", "y_max"), 1 + _MARGIN),
        lines=[stroke.is_line and len(stroke.points.x) > 1 for stroke in strokes],
        color=[stroke.pen.color for stroke in strokes],
        character_set="braille" if has_dots else "ascii",
        force_ascii_characters=[s.pen.letter if s.is_line else "." for s in strokes],
        width=columns,
        height=_HEIGHT,
        x_labels=False,
        y_labels=False,
        x_gridlines=[],
        y_gridlines=[],
    ).splitlines()
    ticks = (np.geomspace if is_log else np.linspace)(high, low, _HEIGHT)
    labelled = range(0, _HEIGHT, (_HEIGHT - 1) // 4) if low < high else [_HEIGHT // 2]
    yield top
    for place, row in enumerate(rows):
        yield f"{row} {number(ticks[place])}" if place in labelled else row
    yield bottom
    first, middle, last = map(number, np.linspace(left, right, 3))
    first, last = (first, last) if left < right else ("", "")
    ends = f"{first:<{_Y_LABELS}}", f"{last:>{_Y_LABELS}}"
    yield " " + middle.center(columns - 2 * _Y_LABELS).join(ends).rstrip()


def _fractions(values: Array, low: Array, high: Array) -> Array:
    """From 0 to 1. Halved first, as the range of the largest floats would overflow."""
    span = high / 2 - low / 2
    return (values / 2 - low / 2) / span if span else np.full(len(values), 0.5)


def _strokes(panel: Panel, pens: Mapping[str, _Pen]) -> Iterator[_Stroke]:
    for label, curve in panel.curves.items():
        x, y = curve.line
        yield _Stroke(curve.line, pens[label], is_line=True)
        if curve.deviation is not None:
            for edge in y - curve.deviation, y + curve.deviation:
                yield _Stroke(Points(x, edge), pens[label], is_line=False)
        if curve.raw is not None and x.size:
            yield _Stroke(_spikes(curve.raw, curve.line), pens[label], is_line=False)


def _spikes(raw: Points, line: Points) -> Points:
    """The extremes, and what is much further from the line than most. All would bury the line."""
    distances = abs(raw.y - np.interp(raw.x, *line))
    is_spike = distances > 2 * np.quantile(distances, 0.9)
    is_spike[[raw.y.argmin(), raw.y.argmax()]] = True
    return raw.where(is_spike)


def _is_drawable(points: Points, is_log: bool) -> Array:
    return np.isfinite(points.y) & (points.y > 0 if is_log else True)


def _wrapped(entries: Sequence[str], columns: int) -> list[str]:
    lines = [entries[0]]
    for entry in entries[1:]:
        if width(click.unstyle(longer := f"{lines[-1]}   {entry}")) <= columns:
            lines[-1] = longer
        else:
            lines.append(entry)
    return lines
