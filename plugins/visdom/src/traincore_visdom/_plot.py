"""A pane of curves over the step."""

import html
from collections.abc import Sequence
from itertools import chain, cycle
from typing import Any

from traincore_visdom._client import Pane
from traincore_visdom._curve import Curve, SmoothedCurve

_COLORS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf")
_COLOR_OF_NAME = dict(zip(("train", "val", "epoch"), _COLORS, strict=False))
_RAW_ALPHA = "50"  # an alpha, in hexadecimal
_FEW_POINTS = 50


class Plot:
    """One plot pane, with a line for each metric or phase."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.log_scale = False
        self._lines: dict[str, list[Curve]] = {}

    def add_line(self, name: str, smoothing: float) -> Sequence[Curve]:
        """Return the line's raw curve, and its smoothed one if any. Add each point to both."""
        curves = [Curve(), SmoothedCurve(smoothing)] if smoothing else [Curve()]
        return self._lines.setdefault(name, curves)

    def render(self) -> Pane:
        taken = {_COLOR_OF_NAME.get(name) for name in self._lines}
        unused = [color for color in _COLORS if color not in taken]
        spare = chain(unused, cycle(_COLORS))
        traces, colors = [], []
        for name, (raw, *smoothed) in self._lines.items():
            color = _COLOR_OF_NAME.get(name) or next(spare)
            traces += [_trace(name, raw), *(_trace(f"{name} (smoothed)", c) for c in smoothed)]
            colors += [color + _RAW_ALPHA, color] if smoothed else [color]
        layout = plot_layout("step") | {
            "yaxis": {
                "type": "log" if self.log_scale else "linear",
                "automargin": True,
                "minorloglabels": "complete",
            },
            "showlegend": True,
            "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
            # Colors go in the layout. In the traces, they would make all compared runs look alike.
            "colorway": colors + [color for color in unused if color not in colors],
        }
        return {"data": traces, "layout": layout, "opts": {"title": self.title}}


def plot_layout(x_title: str) -> dict[str, Any]:
    return {
        "xaxis": {"title": {"text": x_title, "standoff": 4}},
        "margin": {"l": 50, "r": 20, "t": 30, "b": 50},
    }


def _trace(name: str, curve: Curve) -> dict[str, Any]:
    steps, values = curve.points()
    return {
        "type": "scatter",
        # Plotly interprets HTML tags in a name, and TeX between dollar signs.
        "name": html.escape(name, quote=False).replace("$", "&#36;"),
        "x": steps,
        "y": values,
        "mode": "lines+markers" if _needs_markers(values) else "lines",
        "line": {"width": 1.5},
        "marker": {"size": 4, "line": {}},  # the smoothing slider of 0.2.4 fails without a `line`
    }


def _needs_markers(values: list[float | None]) -> bool:
    """Whether the points are few, or a line would miss one that has no neighbour."""
    if len(values) <= _FEW_POINTS:
        return True
    return None in values and any(
        before is None and value is not None and after is None
        for before, value, after in zip([None, *values], values, [*values[1:], None], strict=False)
    )
