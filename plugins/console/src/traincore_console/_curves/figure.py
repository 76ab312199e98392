"""Draws the picture with Matplotlib. Only `traincore plot -o` imports this."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from traincore_console._curves.panels import Array, Curve, Panel, Picture
from traincore_console._text import printable, width

_SETTINGS: Any = {
    "text.usetex": False,
    "text.parse_math": True,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 5),
    "axes.formatter.min_exponent": 3,  # 2 and 0.4 on a log scale, not 2 x 10^0
    "axes.formatter.use_mathtext": True,
    "grid.color": "0.9",
    "grid.linewidth": 0.6,
    "lines.markersize": 2.5,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",  # text stays editable
}
# Okabe and Ito's colours, which colour-blind readers can tell apart. Their yellow is too faint.
_FEW_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (4, 1, 1, 1)))
_PANEL_WIDTH, _PANEL_HEIGHT = 3.4, 2.5  # inches, so that two panels fill a page's width
_LEGEND_FONT = 8
_LEGEND_ROW, _LEGEND_HANDLE, _LEGEND_LETTER = 0.17, 0.47, 0.064  # inches
_MAX_MARKERS = 30
_LONGEST_TITLE, _LONGEST_LABEL = 40, 80

Style = Mapping[str, Any]


def draw(picture: Picture, kind: str) -> bytes:
    """The contents of a file of this kind, such as `png`."""
    count = len(picture.panels)
    columns = count if count <= 3 else 2 if count == 4 else 3 if count <= 9 else 4
    rows = math.ceil(count / columns)
    styles = {label: _style(at, len(picture.labels)) for at, label in enumerate(picture.labels)}
    labels = [printable(label, _LONGEST_LABEL) for label in styles]
    entry_width = _LEGEND_HANDLE + _LEGEND_LETTER * max(map(width, labels))
    figure_width = max(_PANEL_WIDTH * columns, entry_width, _PANEL_WIDTH * min(len(labels) / 8, 2))
    legend_columns = min(int(figure_width / entry_width), len(labels))
    legend_rows = math.ceil(len(labels) / legend_columns)
    height = _PANEL_HEIGHT * rows * (figure_width / columns / _PANEL_WIDTH) ** 0.5
    curves = [curve for panel in picture.panels for curve in panel.curves.values()]
    all_x = np.concatenate([x for curve in curves for x in (curve.line.x, curve.non_finite)])
    notes = _notes(picture, curves)
    height += _LEGEND_ROW * (legend_rows + len(notes))
    with rc_context(_SETTINGS):
        figure = Figure(figsize=(figure_width, height), dpi=200, layout="constrained")
        for place, panel in enumerate(picture.panels, start=1):
            _set_x_axis(axes := figure.add_subplot(rows, columns, place), all_x)
            _add_panel(axes, panel, picture, styles)
        legend = figure.legend(
            [Line2D([], [], **style) for style in styles.values()],
            ["run"] * len(labels),
            loc="outside lower center",
            ncols=math.ceil(len(labels) / legend_rows),
            frameon=False,
            title="\n".join(notes),
            title_fontsize=8,
            fontsize=_LEGEND_FONT,
            columnspacing=1.5,
        )
        legend.get_title().set_multialignment("center")
        # The labels are set afterwards, because `legend` treats a leading _ and $...$ specially.
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
        file = io.BytesIO()
        figure.savefig(file, format=kind)
    return file.getvalue()


def _notes(picture: Picture, curves: Sequence[Curve]) -> list[str]:
    marks = []
    if any(curve.is_partial is not None and curve.is_partial.any() for curve in curves):
        marks.append("dotted: only some of the runs")
    if any(curve.non_finite.size for curve in curves):
        marks.append("\N{MULTIPLICATION SIGN}: NaN or infinite")
    lines = [picture.band_text if picture.group_sizes else "", "; ".join(marks)]
    return list(filter(None, lines))


def _style(place: int, count: int) -> Style:
    if count <= len(_FEW_COLORS):
        return {"color": _FEW_COLORS[place], "linewidth": 1.4}
    # Neighbours share a colour, since their names, and so their settings, are likely to be alike.
    color, dashes = divmod(place, min(math.ceil(count / 10), len(_DASHES)))
    return {
        "color": colormaps["tab10"](color % 10),
        "linestyle": _DASHES[dashes],
        "linewidth": 1.0,
    }


def _add_panel(axes: Axes, panel: Panel, picture: Picture, styles: Mapping[str, Style]) -> None:
    axes.set_title(printable(panel.name, _LONGEST_TITLE), parse_math=False)
    axes.set_xlabel(printable(picture.x_label, _LONGEST_TITLE), parse_math=False)
    if panel.smoothing:
        axes.set_ylabel(f"smoothed ({panel.smoothing:g})", fontsize=7, color="0.4")
    curves = panel.curves
    has_positives = any((curve.line.y > 0).any() for curve in curves.values())
    axes.set_yscale("log" if picture.log_y and has_positives else "linear")
    for label, curve in curves.items():
        _add_curve(axes, curve, styles[label], len(curves))
    bottom, top = axes.get_ylim()
    if axes.get_yscale() == "log" and top / 100 < bottom:
        axes.grid(axis="y", which="minor")  # there may be no power of ten in sight


def _set_x_axis(axes: Axes, x: Array) -> None:
    """`x` is that of all the panels, so that they can be read against each other."""
    left, right = x.min(), x.max()
    margin = 0.03 * (right - left) or max(1, abs(left) / 10)
    axes.set_xlim(left - margin, right + margin)
    is_whole = bool((x % 1 == 0).all())
    axes.xaxis.set_major_locator(
        MaxNLocator(6, integer=is_whole, steps=[1, 2, 5, 10], min_n_ticks=1)
    )
    if 10_000 <= right < 100 * (right - left):
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _add_curve(axes: Axes, curve: Curve, style: Style, curves: int) -> None:
    x, y = curve.line
    color = style["color"]
    if curve.raw is not None:
        alpha = 0.25 if curves <= len(_FEW_COLORS) else 0.18
        axes.plot(*curve.raw, color=color, alpha=alpha, linewidth=0.6, zorder=1.9)
    if curve.deviation is not None and len(x) == 1:
        axes.errorbar(x, y, curve.deviation, color=color, capsize=3, linewidth=1)
    elif curve.deviation is not None:
        low, high = y - curve.deviation, y + curve.deviation
        axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
    marker = "o" if len(x) <= (_MAX_MARKERS if curves <= len(_FEW_COLORS) else 1) else ""
    if curve.is_partial is not None and curve.is_partial.any():
        axes.plot(x, y, color=color, linewidth=0.8, linestyle=":", marker=marker, fillstyle="none")
        y = np.where(curve.is_partial, np.nan, y)
    axes.plot(x, y, marker=marker, **style)
    if curve.non_finite.size:
        left, right = axes.get_xlim()
        slots = np.floor((curve.non_finite - left) / (right - left) * _MAX_MARKERS)
        x = curve.non_finite[np.unique(slots, return_index=True)[1]]
        at_the_top = axes.get_xaxis_transform()
        axes.plot(x, np.ones(len(x)), "x", color=color, transform=at_the_top, clip_on=False, ms=4)
