import gc
import io
import math
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib.figure import Figure
from scipy.io import wavfile

from support.devices import keep_busy, no_syncs, on_each_device, on_side_stream
from traincore import Audio, Histogram, Image, LogError, Media, Table, Text
from traincore._media import image as image_module
from traincore._media import scale
from traincore._media.capture import HostCopy
from traincore._utils import messages

NAN, INF = math.nan, math.inf


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def decoded(image):
    """The pixels as Pillow reads them from the PNG."""
    PIL.Image.open(io.BytesIO(image.png())).verify()
    pixels = np.atleast_3d(PIL.Image.open(io.BytesIO(image.png())))
    assert pixels.shape == (image.height, image.width, image.channels)
    assert np.array_equal(pixels, image.pixels())
    return pixels


def levels(row, **options):
    return decoded(Image([row], **options)).ravel().tolist()


def heard(audio):
    """The samples as SciPy reads them from the WAV."""
    rate, samples = wavfile.read(io.BytesIO(audio.wav()))
    assert (rate, samples.dtype) == (audio.sample_rate, np.int16)
    assert samples.reshape(len(samples), -1).shape == (audio.frames, audio.channels)
    return samples.tolist()


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(
    "convert",
    [
        lambda hwc: hwc,
        lambda hwc: hwc / 255,
        lambda hwc: hwc.transpose(2, 0, 1),
        lambda hwc: hwc[None],
        lambda hwc: torch.tensor(hwc).permute(2, 0, 1),
        lambda hwc: (torch.tensor(hwc).permute(2, 0, 1)[None] / 255).requires_grad_(),
        lambda hwc: (torch.tensor(hwc) / 255).half(),
        lambda hwc: torch.tensor(hwc).to_sparse(),
        lambda hwc: PIL.Image.fromarray(hwc.squeeze()),
    ],
)
def test_every_form_of_a_picture_gives_the_same_png(convert, channels):
    picture = noise(5, 7, channels)
    assert np.array_equal(decoded(Image(convert(picture))), picture)


@pytest.mark.parametrize(
    "make",
    [
        lambda batch: Image(batch),
        lambda batch: Image(batch.transpose(0, 3, 1, 2)),
        lambda batch: Image(batch[..., 0], layout="NHW"),
        lambda batch: Image([torch.tensor(one) for one in batch]),
        lambda batch: Image([PIL.Image.fromarray(one[..., 0]) for one in batch]),
    ],
)
def test_a_batch_becomes_a_grid_in_reading_order(make):
    batch = noise(5, 6, 7, 1)
    expected = np.zeros((14, 25, 1), np.uint8)
    for tile, (top, left) in zip(batch, [(0, 0), (0, 9), (0, 18), (8, 0), (8, 9)], strict=True):
        expected[top : top + 6, left : left + 7] = tile
    assert np.array_equal(decoded(make(batch)), expected)


@pytest.mark.parametrize(
    ("mode", "seen_as"), [("1", "L"), ("P", "RGB"), ("CMYK", "RGB"), ("LA", "RGBA")]
)
def test_pil_modes_keep_their_colours(mode, seen_as):
    picture = PIL.Image.fromarray(noise(3, 4, 3)).convert(mode)
    assert np.array_equal(decoded(Image(picture)), np.atleast_3d(picture.convert(seen_as)))


def test_a_figure_is_drawn_as_it_stands_and_left_as_it_was():
    figure = Figure(figsize=(2, 1), dpi=50, facecolor="red")
    canvas = figure.canvas
    image = Image(figure)
    figure.set_facecolor("blue")
    assert np.array_equal(decoded(image), np.full((50, 100, 4), [255, 0, 0, 255]))
    assert figure.canvas is canvas


@pytest.mark.parametrize(
    ("row", "value_range", "expected"),
    [
        ([0.0, 0.2, 1.0], None, [0, 51, 255]),
        ([-0.001, 1.001], None, [0, 255]),
        ([False, True], None, [0, 255]),
        ([NAN, INF, -INF, 0.2], None, [0, 255, 0, 51]),
        ([NAN, NAN], None, [0, 0]),
        ([-2.0, -0.6, 1.0, 9.0], (-1, 1), [0, 51, 255, 255]),
        ([0, 2, 10], (0, 10), [0, 51, 255]),
        ([10.0, 12.0, 20.0, NAN], "auto", [0, 51, 255, 0]),
        ([7.0, 7.0], "auto", [0, 0]),
        ([-1.7e308, 1.7e308], "auto", [0, 255]),
    ],
)
def test_values_become_levels(row, value_range, expected):
    assert levels(row, value_range=value_range) == expected


def test_bfloat16_is_read():
    values = torch.tensor([[0.0, 1.0]], dtype=torch.bfloat16)
    assert decoded(Image(values)).ravel().tolist() == [0, 255]
    assert Histogram(values).buckets().sum == 1


def test_layout_settles_an_ambiguous_shape():
    picture = noise(3, 8, 4)
    assert np.array_equal(decoded(Image(picture, layout="HWC")), picture)
    assert np.array_equal(decoded(Image(picture, layout="CHW")), picture.transpose(1, 2, 0))


def clip(samples, **options):
    return Audio(samples, **{"sample_rate": 8000, **options})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image(noise(3, 8, 3)), "layout='CHW' or layout='HWC'"),
        (lambda: Image(noise(2, 3, 8, 4)), "layout='NCHW' or layout='NHWC'"),
        (lambda: Image(noise(16, 8, 8)), "Pass layout='NHW'"),
        (lambda: Image(noise(3, 8, 8), layout="HWC"), "does not fit.*layout='CHW'"),
        (lambda: Image(noise(8, 8), layout="WH"), "layout must be one of"),
        (lambda: Image(noise(8)), "Reshape"),
        (lambda: Image(noise(2, 2, 8, 8)), "Reshape"),
        (lambda: Image(noise(0, 3, 8, 8)), "no pixels"),
        (lambda: Image([[-1.0, 1.0]]), "from -1 to 1.*value_range="),
        (lambda: Image(torch.tensor([[0.0, 255.0, NAN]])), "from 0 to 255.*value_range="),
        (lambda: Image(torch.eye(2).long()), "int64.*value_range="),
        (lambda: Image(noise(8, 8), value_range=(1, 1)), "low < high"),
        (lambda: Image(noise(8, 8), value_range=(0, INF)), "low < high"),
        (lambda: Image(noise(8, 8), value_range="01"), "low < high"),
        (lambda: Image(noise(8, 8), value_range=255), "low < high"),
        (lambda: Image(noise(8, 8), caption=3), "caption must be a str"),
        (lambda: Image("cat.png"), "real numbers.*str"),
        (lambda: Image(None), "real numbers"),
        (lambda: Image([torch.eye(2), torch.eye(3)]), "all of one shape"),
        (lambda: Image(torch.eye(2, device="meta")), "cannot read"),
        (lambda: Histogram(torch.ones(2, dtype=torch.cfloat)), "real numbers"),
        (lambda: Histogram([1], bins=0), "bins must be"),
        (lambda: Histogram([1], bins=513), "bins must be"),
        (lambda: Histogram([1], bins="auto"), "bins must be"),
        (lambda: clip(np.zeros((2, 2))), "layout='CT' or layout='TC'"),
        (lambda: clip(np.zeros((8, 100))), "one clip"),
        (lambda: clip(np.zeros(9), layout="CT"), "does not fit.*layout='T'"),
        (lambda: clip([]), "no samples"),
        (lambda: clip([0.0, 3.0]), "value_range="),
        (lambda: clip(np.zeros(9, np.int32)), "int32.*value_range="),
        (lambda: clip([0.0], sample_rate=0), "sample_rate must be"),
        (lambda: clip([0.0], sample_rate=22.05), "sample_rate must be"),
        (lambda: clip([0.0], sample_rate=NAN), "sample_rate must be"),
        (lambda: Text(b"bytes"), "must be a str"),
        (lambda: Table([[1, 2], [3]]), "Row 1 .* 1 cells for 2 columns"),
        (lambda: Table([[1]], columns=["a", "b"]), "Row 0"),
        (lambda: Table([[1, 2]], columns="ab"), "columns must be a list"),
        (lambda: Table([[1, 2]], columns=["a", "a"]), "same name"),
        (lambda: Table(pd.DataFrame([[1, 2]], columns=["a", "a"])), "same name"),
        (lambda: Table(["ab", "cd"]), "row must be a list"),
        (lambda: Table(3), "rows must be a list"),
        (lambda: Table({"a": [1], "b": [1, 2]}), "equally long"),
        (lambda: Table({"a": [1]}, columns=["b"]), "no column 'b'"),
        (lambda: Table([{"a": 1}], columns=["b"]), "no column 'b'"),
        (lambda: Table([[Text("x")]]), "cannot hold Text"),
    ],
)
def test_a_mistake_is_refused_at_the_call_with_its_fix(make, message):
    with pytest.raises(LogError, match=message):
        make()


@pytest.mark.parametrize(
    "make",
    [
        # These are views of one element: a copy would need terabytes.
        lambda: Image(torch.zeros(1).expand(10**6, 10**6)),
        lambda: Image([torch.zeros(1).expand(10**6, 10**6)]),
        lambda: Image([np.broadcast_to(0.0, (10**6, 10**6))]),
        lambda: Image(Figure(figsize=(500, 500))),
        lambda: Histogram(np.broadcast_to(0.0, (10**12,))),
        lambda: clip(torch.zeros(1).expand(10**12)),
        lambda: Table(torch.zeros(1).expand(10**6, 10**6)),
        lambda: Table(repeat(["x" * 2**20])),
        lambda: Text("x" * 2**28),
    ],
)
def test_a_huge_value_is_refused_before_it_is_copied(make):
    with pytest.raises(LogError, match="limit of 256 MiB"):
        make()


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_later_changes_to_the_source_do_not_show(zeros):
    source, cell = zeros((2, 5)), ["before"]
    image, histogram, audio = Image(source), Histogram(source), clip(source)
    table = Table([[source[0, 0], cell]])
    source += 1
    cell.clear()
    assert decoded(image).max() == histogram.buckets().max == np.max(heard(audio)) == 0
    assert table.rows == ((0.0, "['before']"),)


def test_no_graph_is_kept_alive():
    weights = torch.ones(2, 5, requires_grad=True)
    values = [kind(weights * 0.5) for kind in (Image, Histogram, clip, Table)]
    weights = weakref.ref(weights)
    gc.collect()
    assert weights() is None
    assert all(isinstance(value, Media) for value in values)


def test_encoding_happens_once_and_on_the_thread_that_asks(monkeypatch):
    encode, threads, together = image_module.encode_png, [], threading.Barrier(4)

    def spy(pixels):
        threads.append(threading.current_thread())
        return encode(pixels)

    def ask(_):
        together.wait()
        return image.png()

    monkeypatch.setattr(image_module, "encode_png", spy)
    image = Image(noise(500, 500, 3))
    nbytes = image.nbytes
    assert not threads
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(ask, range(4)))) == 1
    assert len(threads) == 1
    assert image.nbytes == nbytes >= 750_000  # a queue adds it and later subtracts it
    assert not image.pixels().flags.writeable


def test_a_range_that_could_not_be_checked_at_the_call_warns_once(monkeypatch, caplog):
    class CopyDone:
        """Stands in for a CUDA event."""

        waits = 0

        def synchronize(self):
            CopyDone.waits += 1

    monkeypatch.setattr(scale, "_warnings", messages.WarnOnce())
    monkeypatch.setattr(
        image_module, "capture", lambda _, data: HostCopy(np.array(data), CopyDone())
    )
    images = [Image([[-1.0, -0.6, 1.0]]), Image([[0.0, 2.0, 10.0]]), Image([[0.0, 0.2, 0.4]])]
    assert CopyDone.waits == 0
    shown = [decoded(image).ravel().tolist() for image in images]
    assert shown == [[0, 51, 255], [0, 51, 255], [0, 51, 102]]
    assert caplog.text.count("value_range=(low, high)") == 1


@on_each_device
def test_values_are_captured_in_stream_order_without_a_sync(device):
    with on_side_stream(device):
        source = torch.ones(5, 2, device=device, dtype=torch.bfloat16).T
        keep_busy(device)
        with no_syncs(device):
            image, histogram, audio = Image(source), Histogram(source), clip(source)
        source.zero_()
    assert decoded(image).min() == 255
    assert histogram.buckets().sum == 10
    assert np.min(heard(audio)) == 32767


def test_a_histogram_counts_the_finite_values():
    buckets = Histogram(torch.tensor([[0, 1, 1, NAN], [3, 4, INF, -INF]]), bins=2).buckets()
    assert buckets._asdict() == {
        "edges": (0, 2, 4),
        "counts": (3, 2),
        "min": 0,
        "max": 4,
        "total": 5,
        "sum": 9,
        "sum_squares": 27,
    }


@pytest.mark.filterwarnings("error")
@given(
    values=st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?"]).flatmap(
        lambda dtype: arrays(dtype, st.integers(0, 6))
    ),
    bins=st.sampled_from([1, 2, 64, 512]),
)
def test_any_values_fit_into_rising_finite_buckets(values, bins):
    buckets = Histogram(values, bins=bins).buckets()
    assert sum(buckets.counts) == buckets.total == np.isfinite(values).sum()
    assert len(buckets.edges) == len(buckets.counts) + 1 == bins + 1
    assert list(buckets.edges) == sorted(set(buckets.edges))
    assert np.isfinite(buckets.edges).all()


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (torch.tensor([-1.0, 0.0, 1.0, NAN]), {}, [-32768, 0, 32767, 0]),
        (np.array([-5, 7], np.int16), {"sample_rate": 44.1e3}, [-5, 7]),
        (np.array([[1, 2, 3], [4, 5, 6]], np.int16), {}, [[1, 4], [2, 5], [3, 6]]),
        (np.array([[1, 4], [2, 5], [3, 6]], np.int16), {}, [[1, 4], [2, 5], [3, 6]]),
        (np.array([[1, 2], [3, 4]], np.int16), {"layout": "CT"}, [[1, 3], [2, 4]]),
        ([0.0, 8.0, -2.0], {"value_range": "auto"}, [0, 32767, -8192]),
        ([0.0, 0.0], {"value_range": "auto"}, [0, 0]),
    ],
)
def test_audio_becomes_a_wav(samples, options, expected):
    assert heard(clip(samples, **options)) == expected


@pytest.mark.parametrize(
    "table",
    [
        lambda: Table([(1, "x"), (2, "y")], columns=["n", "s"]),
        lambda: Table(
            zip(torch.tensor([1, 2]), np.array(["x", "y"]), strict=True), columns=[*"ns"]
        ),
        lambda: Table([{"n": 1, "s": "x"}, {"s": "y", "n": 2}]),
        lambda: Table({"n": torch.tensor([1, 2]), "s": ["x", "y"]}),
        lambda: Table({"s": ["x", "y"], "more": [0, 0], "n": [1, 2]}, columns=["n", "s"]),
        lambda: Table(pd.DataFrame({"n": [1, 2], "s": ["x", "y"]})),
    ],
)
def test_every_form_of_a_table_gives_the_same_cells(table):
    assert table().columns == ("n", "s")
    assert repr(table().rows) == "((1, 'x'), (2, 'y'))"


def test_tables_with_gaps_no_names_or_no_rows():
    assert Table([{"a": True}, {"b": 0.5}]).rows == ((True, None), (None, 0.5))
    assert Table(np.eye(2)).columns == ("0", "1")
    assert (Table({"a": []}).columns, Table([], columns=["a"]).rows) == (("a",), ())


def test_secrets_are_hidden_even_if_learnt_later(monkeypatch):
    monkeypatch.setattr(messages, "_secrets", frozenset())
    line = "key hunter2hunter2 \ud800"
    text, table = Text(line), Table([[line]], columns=[line])
    image, audio = Image([[0.0]], caption=line), clip([0.0], caption=line)
    messages.keep_secret("hunter2hunter2")
    read = {text.text, table.columns[0], table.rows[0][0], image.caption, audio.caption}
    assert read == {"key [hidden] \\ud800"}
    assert "hunter2" not in repr([text, table, image, audio])


def test_media_need_only_numpy():
    script = """
import sys, traincore
traincore.Image([[0.5]]).png(), traincore.Table([[1]]).rows, traincore.Histogram([1]).buckets()
print({"torch", "PIL", "matplotlib", "pandas"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
