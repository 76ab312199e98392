"""Draws curves with Matplotlib. Only `traincore plot` imports this."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from traincore import MovingAverage, split_name
from traincore_console._series import Series
from traincore_console._text import printable

_SETTINGS: Any = {
    "text.usetex": False,
    "agg.path.chunksize": 10_000,  # a long noisy curve overflows the renderer without it
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MAX_MARKERS = 50
_LONGEST_LABEL = 60


def draw(
    runs: Mapping[str, Mapping[str, Series]],
    names: Sequence[str],
    *,
    smoothing: float,
    log_y: bool,
    kind: str,
) -> bytes:
    """A picture with a panel for each name, and in it a curve for each run that has it."""
    columns = math.ceil(math.sqrt(len(names)))
    rows = math.ceil(len(names) / columns)
    styles = {
        run: {"color": f"C{place % 10}", "linestyle": ("-", "--", ":", "-.")[place // 10 % 4]}
        for place, run in enumerate(runs)
    }
    with rc_context(_SETTINGS):
        height = 3.2 * rows + 0.25 * math.ceil(len(runs) / columns)
        figure = Figure(figsize=(4.8 * columns, height), dpi=130, layout="constrained")
        for place, name in enumerate(names, start=1):
            axes = figure.add_subplot(rows, columns, place, xlabel="step")
            axes.set_title(printable(name, _LONGEST_LABEL), parse_math=False)
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
            axes.set_yscale("log" if log_y else "linear")
            # Only training curves are smoothed. The other phases' points are already means.
            weight = smoothing if split_name(name)[0] == "train" else 0
            for run, curves in runs.items():
                if name in curves:
                    _add_curve(axes, curves[name], weight, styles[run])
        _add_legend(figure, styles, columns)
        picture = io.BytesIO()
        figure.savefig(picture, format=kind)
    return picture.getvalue()


def _add_curve(axes: Axes, curve: Series, smoothing: float, style: Mapping[str, Any]) -> None:
    values: Sequence[float] = curve.values
    if smoothing:
        axes.plot(curve.steps, values, color=style["color"], alpha=0.25, linewidth=0.8, zorder=1.9)
        values = list(map(MovingAverage(smoothing).add, values))
    axes.plot(curve.steps, values, marker="." if len(values) <= _MAX_MARKERS else "", **style)


def _add_legend(figure: Figure, styles: Mapping[str, Mapping[str, Any]], columns: int) -> None:
    handles = [Line2D([], [], **style) for style in styles.values()]
    legend = figure.legend(
        handles, ["run"] * len(handles), loc="outside lower center", ncols=columns, frameon=False
    )
    # The labels are set afterwards, because `legend` treats a leading _ and $...$ specially.
    for text, run in zip(legend.get_texts(), styles, strict=True):
        text.set(text=printable(run), parse_math=False)
