"""The panes for media and text. Visdom runs a text pane as HTML, so all text is escaped here."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from itertools import pairwise

import traincore
from traincore_visdom._client import Pane
from traincore_visdom._plot import plot_layout

_MAX_ROWS = 1000  # a browser stalls on a huge table
_SHORTEST_SIDE, _LONGEST_SIDE = 280, 800  # of a new image pane, in pixels
_TEXT_STYLE = "white-space:pre-wrap;word-break:normal;background:none;border:0;margin:0;padding:4px"
_CELL_STYLE = "padding:1px 8px;border-bottom:1px solid #ddd;text-align:left;white-space:pre-wrap"
_HEADER_STYLE = f"{_CELL_STYLE};position:sticky;top:0;background:#fff"  # 0.3 scrolls to the end


def is_drawable(media: traincore.Media) -> bool:
    kinds = traincore.Image, traincore.Histogram, traincore.Text, traincore.Table, traincore.Audio
    return isinstance(media, kinds)


def media_pane(title: str, media: traincore.Media) -> Pane:
    match media:
        case traincore.Image():
            return _image_pane(title, media)
        case traincore.Histogram():
            return _histogram_pane(title, media)
        case traincore.Text():
            return text_pane(title, media.text)
        case traincore.Table():
            return table_pane(title, media.columns, media.rows)
        case traincore.Audio():
            player = f'<audio controls src="{_data_url("audio/wav", media.wav())}"></audio>'
            return _html_pane(
                title, player + _paragraph(media.caption or ""), width=320, height=100
            )
    raise TypeError(f"Visdom cannot draw a {type(media).__name__}.")


def text_pane(title: str, text: str) -> Pane:
    return _html_pane(title, _paragraph(text))


def table_pane(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Pane:
    body = "".join(_row("td", _CELL_STYLE, row) for row in rows[:_MAX_ROWS])
    table = f'<table style="border-spacing:0">{_row("th", _HEADER_STYLE, columns)}{body}</table>'
    if len(rows) > _MAX_ROWS:
        table = _paragraph(f"The first {_MAX_ROWS:,} of {len(rows):,} rows.") + table
    return _html_pane(title, table)


def _image_pane(title: str, image: "traincore.Image") -> Pane:
    side = max(image.width, image.height)
    zoom = min(max(side, _SHORTEST_SIDE), _LONGEST_SIDE) / side
    content = {"src": _data_url("image/png", image.png()), "caption": image.caption}
    size = {"width": round(image.width * zoom), "height": round(image.height * zoom)}
    return {"data": [{"type": "image", "content": content}], "opts": {"title": title, **size}}


def _histogram_pane(title: str, histogram: "traincore.Histogram") -> Pane:
    buckets = histogram.buckets()
    bins = list(pairwise(map(float, buckets.edges)))
    bars = {
        "type": "bar",
        "x": [low / 2 + high / 2 for low, high in bins],
        "y": [int(count) for count in buckets.counts],
    }
    layout = plot_layout("value") | {"bargap": 0}
    return {"data": [bars], "layout": layout, "opts": {"title": title}}


def _html_pane(title: str, content: str, **size: int) -> Pane:
    return {"data": [{"type": "text", "content": content}], "opts": {"title": title, **size}}


def _paragraph(text: str) -> str:
    return f'<pre style="{_TEXT_STYLE}">\n{escape(text)}</pre>'  # HTML drops a first newline


def _row(tag: str, style: str, cells: Iterable[object]) -> str:
    texts = ("" if cell is None else escape(str(cell)) for cell in cells)
    return "<tr>" + "".join(f'<{tag} style="{style}">{t}</{tag}>' for t in texts) + "</tr>"


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"
