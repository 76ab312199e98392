"""Images from tensors, arrays, PIL images and Matplotlib figures."""

import math
from importlib import import_module
from typing import Any, Literal, get_args

import numpy as np

from traincore._media.capture import Array, capture, check_size, is_instance
from traincore._media.lazy import Lazy
from traincore._media.png import encode_png
from traincore._media.scale import Quantizer, ValueRange
from traincore._media.text import Captioned
from traincore._types.errors import LogError

Layout = Literal["HW", "CHW", "HWC", "NHW", "NCHW", "NHWC"]

_CHANNELS = (1, 3, 4)
_GAP = 2  # pixels between the tiles of a grid
_QUANTIZER = Quantizer("Image", np.uint8, default_range=(0, 1))


class Image(Captioned):
    """A grey, RGB or RGBA picture, or a batch of them, which becomes a grid.

    `data` is a tensor, an array, a PIL image, a Matplotlib figure, or a list of one of these.
    `layout` names its axes where the shape is ambiguous. `value_range` gives the values of black
    and white, or is `"auto"`; by default they are 0 and 1, or 0 and 255 for uint8.
    """

    def __init__(
        self,
        data: Any,
        *,
        caption: str | None = None,
        layout: Layout | None = None,
        value_range: ValueRange = None,
    ) -> None:
        super().__init__(caption)
        data, known_layout = _rasterize(data)
        captured = capture("Image", data)
        axes = _infer_layout(captured.buffer.shape, known_layout or layout)
        checked_range = _QUANTIZER.check_range(captured, value_range)
        self._shape = _grid_shape(*_as_batch(captured.buffer, axes).shape)
        self._nbytes += max(captured.buffer.nbytes, math.prod(self._shape))
        check_size("Image", math.prod(self._shape))
        self._pixels = pixels = Lazy(
            lambda: _grid(_as_batch(_QUANTIZER.apply(captured.values(), checked_range), axes))
        )
        self._png = Lazy(lambda: encode_png(pixels()))

    @property
    def height(self) -> int:
        """In pixels. For a batch, that of the whole grid."""
        return self._shape[0]

    @property
    def width(self) -> int:
        """In pixels. For a batch, that of the whole grid."""
        return self._shape[1]

    @property
    def channels(self) -> int:
        """1 for grey, 3 for RGB, 4 for RGBA."""
        return self._shape[2]

    def pixels(self) -> Array:
        """A read-only uint8 array of shape (height, width, channels)."""
        return self._pixels()

    def png(self) -> bytes:
        """The image as a PNG file."""
        return self._png()

    def __repr__(self) -> str:
        return f"<Image {self.width}x{self.height}, channels={self.channels}>"


def _rasterize(data: Any) -> tuple[Any, str | None]:
    """Turn PIL images and figures into arrays, with their layout. Pass anything else through."""
    if isinstance(data, list | tuple) and data and all(map(_is_picture, data)):
        return [_picture_pixels(picture) for picture in data], "NHWC"
    return (_picture_pixels(data), "HWC") if _is_picture(data) else (data, None)


def _is_picture(data: object) -> bool:
    return is_instance(data, "PIL.Image", "Image") or _is_figure(data)


def _is_figure(data: object) -> bool:
    return is_instance(data, "matplotlib.figure", "Figure")


def _picture_pixels(picture: Any) -> Array:
    if _is_figure(picture):
        return _draw(picture)
    check_size("Image", picture.width * picture.height * len(picture.getbands()))
    if picture.mode[-1] in "Aa" or "transparency" in picture.info:
        picture = picture.convert("RGBA")
    elif picture.mode == "1":
        picture = picture.convert("L")
    elif picture.mode[0] not in "IF" and picture.mode != "L":  # palette, CMYK and the like
        picture = picture.convert("RGB")
    return np.atleast_3d(np.asarray(picture))


def _draw(figure: Any) -> Array:
    """Draw the figure now: that is cheaper than copying it, and figures are not thread-safe."""
    check_size("Image", int(figure.bbox.width * figure.bbox.height) * 4)
    own_canvas = figure.canvas
    try:
        canvas = import_module("matplotlib.backends.backend_agg").FigureCanvasAgg(figure)
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())
    finally:
        figure.set_canvas(own_canvas)


def _infer_layout(shape: tuple[int, ...], layout: str | None) -> str:
    if layout is not None and layout not in get_args(Layout):
        raise LogError(f"layout must be one of {', '.join(get_args(Layout))}, not {layout!r}.")
    if 0 in shape:
        raise LogError(f"An Image of shape {shape} has no pixels.")
    fitting = [
        axes
        for axes in get_args(Layout)
        if len(axes) == len(shape) and ("C" not in axes or shape[axes.index("C")] in _CHANNELS)
    ]
    # NHW is never inferred: a batch of three grey images would look like one CHW image in colour.
    likely = [axes for axes in fitting if (axes == layout if layout else axes != "NHW")]
    if len(likely) == 1:
        return str(likely[0])
    problem = f"does not fit layout={layout!r}" if layout else "has no clear layout"
    choices = " or ".join(f"layout={axes!r}" for axes in fitting)
    raise LogError(
        f"An Image of shape {shape} {problem}. "
        + (f"Pass {choices}. " if choices else "Reshape it to HW, CHW, HWC, NCHW or NHWC. ")
        + "(N: pictures, H: height, W: width, C: 1, 3 or 4 channels.)"
    )


def _as_batch(array: Array, axes: str) -> Array:
    """A view with the axes NHWC."""
    missing = [axis for axis in "NHWC" if axis not in axes]
    named = [*axes, *missing]
    return array[(..., *[None] * len(missing))].transpose([named.index(axis) for axis in "NHWC"])


def _columns(count: int) -> int:
    return math.ceil(math.sqrt(count))


def _grid_shape(count: int, height: int, width: int, channels: int) -> tuple[int, int, int]:
    columns = _columns(count)
    rows = math.ceil(count / columns)
    return rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, channels


def _grid(batch: Array) -> Array:
    count, height, width, _ = batch.shape
    grid = np.zeros(_grid_shape(*batch.shape), np.uint8)
    for index, tile in enumerate(batch):
        row, column = divmod(index, _columns(count))
        top, left = row * (height + _GAP), column * (width + _GAP)
        grid[top : top + height, left : left + width] = tile
    grid.flags.writeable = False  # all sinks share it
    return grid
