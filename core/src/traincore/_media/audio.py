"""Sound, as 16-bit WAV."""

import io
import wave
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np

from traincore._media.capture import Array, capture
from traincore._media.lazy import Lazy
from traincore._media.scale import Quantizer, ValueRange
from traincore._media.text import Captioned
from traincore._types.errors import LogError

Layout = Literal["T", "CT", "TC"]

_MAX_SAMPLE_RATE = 1_000_000
_QUANTIZER = Quantizer("Audio", np.int16, default_range=(-1, 1))


class Audio(Captioned):
    """A mono or stereo clip, from a tensor or an array.

    `layout` names the axes (C for channels, T for time) where the shape is ambiguous.
    `value_range` is the lowest and highest amplitude, or `"auto"`. By default it is -1 and 1, or
    the limits of int16.
    """

    def __init__(
        self,
        samples: Any,
        *,
        sample_rate: int,
        caption: str | None = None,
        layout: Layout | None = None,
        value_range: ValueRange = None,
    ) -> None:
        super().__init__(caption)
        self._sample_rate = rate = _checked_rate(sample_rate)
        captured = capture("Audio", samples)
        axes = _infer_layout(captured.buffer.shape, layout)
        checked_range = _QUANTIZER.check_range(captured, value_range)
        self._shape: tuple[int, ...] = _as_frames(captured.buffer, axes).shape
        self._nbytes += captured.buffer.nbytes
        self._wav = Lazy(
            lambda: _encode_wav(
                _as_frames(_QUANTIZER.apply(captured.values(), checked_range), axes), rate
            )
        )

    @property
    def sample_rate(self) -> int:
        """In hertz."""
        return self._sample_rate

    @property
    def frames(self) -> int:
        """The number of samples in each channel."""
        return self._shape[0]

    @property
    def channels(self) -> int:
        """1 for mono, 2 for stereo."""
        return self._shape[1]

    def wav(self) -> bytes:
        """The clip as a 16-bit WAV file."""
        return self._wav()

    def __repr__(self) -> str:
        return f"<Audio of {self.frames / self.sample_rate:.3g} s, channels={self.channels}>"


def _checked_rate(rate: Any) -> int:
    if not (isinstance(rate, Real) and 1 <= float(rate) <= _MAX_SAMPLE_RATE and rate % 1 == 0):
        raise LogError(
            f"sample_rate must be a whole number of hertz from 1 to {_MAX_SAMPLE_RATE:,}, "
            f"not {rate!r:.100}."
        )
    return int(float(rate))


def _infer_layout(shape: tuple[int, ...], layout: str | None) -> str:
    if 0 in shape:
        raise LogError(f"Audio of shape {shape} has no samples.")
    fitting = [
        axes
        for axes in get_args(Layout)
        if len(axes) == len(shape) and ("C" not in axes or shape[axes.index("C")] <= 2)
    ]
    likely = [axes for axes in fitting if layout in (None, axes)]
    if len(likely) == 1:
        return str(likely[0])
    problem = f"does not fit layout={layout!r}" if layout else "has no clear layout"
    choices = " or ".join(f"layout={axes!r}" for axes in fitting)
    raise LogError(
        f"Audio of shape {shape} {problem}. "
        + (f"Pass {choices}. " if choices else "Pass one clip, with the axes T, CT or TC. ")
        + "(T: time, C: 1 or 2 channels.)"
    )


def _as_frames(array: Array, axes: str) -> Array:
    """A view with the axes TC."""
    return array if axes == "TC" else np.atleast_2d(array).T


def _encode_wav(frames: Array, sample_rate: int) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(frames.shape[1])
        file.setsampwidth(frames.itemsize)
        file.setframerate(sample_rate)
        file.writeframes(frames.tobytes())
    return buffer.getvalue()
