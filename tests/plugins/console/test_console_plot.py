"""`traincore plot` on a sweep: groups, the x axis, thinning, smoothing and the terminal."""

import math
import re
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import traincore
from support.sweeps import call, train, write
from traincore._history import columns
from traincore_console import _plot
from traincore_console._curves import streams, terminal
from traincore_console._curves.panels import Points
from traincore_console._plot import plot
from traincore_console._runs import runs
from traincore_console._smoothing import is_rate_or_counter


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    train(folder / "a", {"lr": 0.1}, [3.0, 1.0, 4.0])
    train(folder / "b", {"lr": 0.1}, [5.0, 5.0])
    train(folder / "c", {"lr": 0.01}, [4.0, math.inf, 2.0])
    return folder


@pytest.fixture
def picture(monkeypatch):
    """Runs `plot`, and returns what it would draw."""
    shown = []
    monkeypatch.setattr(_plot, "_show", lambda picture, _: shown.append(picture))
    return lambda *arguments: call(plot, *arguments) and shown.pop()


@pytest.fixture
def figure(monkeypatch, tmp_path):
    """Runs `plot`, and returns the figure that it saved."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (saved.append(f), save(f, *a, **k)))
    return lambda *arguments: call(plot, *arguments, "-o", tmp_path / "a.svg") and saved.pop()


def xy(picture, panel=0):
    [curve] = picture.panels[panel].curves.values()
    return [axis.tolist() for axis in curve.raw or curve.line]


def test_it_takes_a_folder_and_conditions_and_puts_losses_and_evaluations_first(sweep, picture):
    shown = picture(sweep, "--where", "val/loss>3", "--where", "lr=0.1", "-m", "*")
    assert shown.labels == ["a", "b"]
    assert [panel.name for panel in shown.panels] == [
        *("train/loss", "val/loss", "val/acc", "epoch/loss"),
        *("train/tokens", "train/size", "epoch/tokens", "epoch/size"),
    ]


def test_a_group_is_its_mean_and_a_band_and_dotted_where_a_run_has_ended(sweep, figure, tmp_path):
    [axes] = figure(sweep, "--group-by", "lr", "-m", "val/loss").axes
    alone, marks, dotted, solid = axes.lines
    assert (alone.get_xydata().tolist(), marks.get_xdata()) == ([[2, 4], [6, 2]], [4])
    assert (dotted.get_xydata().tolist(), dotted.get_ls()) == ([[2, 4], [4, 3], [6, 4]], ":")
    np.testing.assert_array_equal(solid.get_ydata(), [4, 3, math.nan])
    corners = np.unique(axes.collections[1].get_paths()[0].vertices, axis=0)
    assert corners[:, 1] == pytest.approx([4 - 2**0.5, 4 + 2**0.5, 3 - 8**0.5, 3 + 8**0.5])
    texts = set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert {"lr=0.01", "lr=0.1", "mean ± standard deviation of 1 to 2 runs"} <= texts


def test_thirty_runs_look_different_and_their_legend_fits_and_covers_no_panel(tmp_path, figure):
    for seed in range(30):
        write(tmp_path / f"a-long-name-{seed}", [(s, 0, "val", {"x": s * seed}) for s in (1, 2)])
    drawn = figure(tmp_path)
    [axes], [legend] = drawn.axes, drawn.legends
    assert len({(line.get_color(), line._unscaled_dash_pattern[1]) for line in axes.lines}) == 30
    drawn.draw_without_rendering()
    box = legend.get_window_extent()
    assert drawn.bbox.contains(*box.min)
    assert drawn.bbox.contains(*box.max)
    assert not box.overlaps(axes.get_tightbbox())


@pytest.mark.parametrize(
    ("x", "label", "of_steps", "of_evaluations"),
    [
        ("tokens", "tokens", [100, 200, 300, 400], [200, 400]),
        ("size:sum", "size (total)", [100, 200, 300, 400], [200, 400]),
        ("epoch", "epoch", [0, 0.5, 1, 1.5], [0, 1]),
        ("val/acc", "val/acc", [0, 0, 0.1], [0, 0.1]),
    ],
)
def test_x_is_any_logged_value_or_the_epoch(sweep, picture, x, label, of_steps, of_evaluations):
    shown = picture(sweep / "b", "--x", x, "-m", "train/loss", "-m", "val/loss")
    assert (shown.x_label, xy(shown)[0], xy(shown, 1)[0]) == (label, of_steps, of_evaluations)


@pytest.mark.parametrize("chunk_bytes", [1, 10**6])
def test_an_evaluation_takes_the_latest_x_at_its_step(tmp_path, picture, monkeypatch, chunk_bytes):
    monkeypatch.setattr(columns, "_CHUNK_BYTES", chunk_bytes)
    rows = [(0, 0, "val", {"y": 0}), (1, 0, "train", {"n": 10}), (2, 0, "train", {})]
    # One inside a step comes before that step's own record.
    rows += [(2, 0, "val", {"y": 1}), (3, 0, "val", {"y": 2}), (3, 0, "train", {"n": 30})]
    write(tmp_path, [*rows, (4, 0, "train", {"n": 40}), (4, 0, "val", {"y": 3})], frame=1)
    assert xy(picture(tmp_path, "--x", "n")) == [[10, 30, 40], [1, 2, 3]]
    assert xy(picture(tmp_path, "--x", "n:sum", "-m", "y")) == [[10, 40, 80], [1, 2, 3]]


def test_time_leaves_out_the_wait_between_attempts(tmp_path, picture):
    write(tmp_path, [(step, 1000 + 60 * step, "train", {"x": 1}) for step in (1, 2, 3)])
    write(tmp_path, [(step, 9000 + 60 * step, "train", {"x": 1}) for step in (3, 4, 5)], after=2)
    shown = picture(tmp_path, "--x", "time")
    assert (shown.x_label, xy(shown)[0]) == ("time (min)", [0, 1, 1, 2, 3])


def test_a_run_that_lacks_x_is_named(sweep, tmp_path):
    write(tmp_path / "d", [(1, 0, "val", {"loss": 1})])
    result = call(plot, sweep / "a", tmp_path, "--x", "tokens", "-m", "val/loss")
    assert re.fullmatch("Left out, as they did not log tokens: .*/d.\n", result.stderr)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--x token", "Cannot draw against 'token'.*Did you mean 'train/tokens'"),
        ("--x *s", "ambiguous"),
        ("--x loss --group-by lr", "needs an --x that never falls"),
        ("--where lr=5", "none of the 3 runs passes"),
        ("--group-by lrr", "Did you mean 'lr'"),
    ],
)
def test_a_mistake_is_named(sweep, arguments, message):
    with pytest.raises(traincore.ConfigError, match=message):
        call(plot, sweep, *arguments.split())


def test_memory_is_bounded_and_spikes_survive_alone_and_in_a_group(tmp_path, picture, monkeypatch):
    monkeypatch.setattr(columns, "_CHUNK_BYTES", 20_000)
    monkeypatch.setattr(streams, "MAX_BUCKETS", 50)
    losses = np.random.default_rng(0).random((2, 40_000))
    losses[0, 12_344], losses[1, 23_455] = 100, -50
    for seed, own in enumerate(losses.tolist()):
        rows = [(step, 0, "train", {"loss": loss}) for step, loss in enumerate(own, 1)]
        write(tmp_path / str(seed), rows, hparams={"lr": 1}, frame=200)

    x, y = xy(picture(tmp_path / "0"))
    assert (x[0], x[np.argmax(y)], max(y), x[-1]) == (1, 12_345, 100, 40_000)
    assert len(x) <= 102
    tracemalloc.start()
    try:
        shown = picture(tmp_path, "--group-by", "lr", "--smoothing", 0)
        assert tracemalloc.get_traced_memory()[1] < losses[0].nbytes
    finally:
        tracemalloc.stop()
    curve = shown.panels[0].curves["lr=1"]
    at = curve.line.x.astype(int) - 1
    assert {12_344, 23_455} <= set(at)
    assert curve.line.y == pytest.approx(losses.mean(0)[at])
    assert curve.deviation == pytest.approx(losses.std(0, ddof=1)[at])


PIECES = st.lists(st.lists(st.floats(-1e6, 1e6), max_size=40), max_size=5)


@settings(max_examples=50)
@given(PIECES, st.floats(0, 0.999))
def test_smoothing_in_pieces_is_the_bars_moving_average(pieces, smoothing):
    smoother, average = streams.Smoother(smoothing), traincore.MovingAverage(smoothing)
    for piece in pieces:
        assert smoother(np.array(piece)) == pytest.approx(list(map(average.add, piece)), abs=1e-6)


@settings(max_examples=50)
@given(PIECES)
def test_thinning_in_pieces_keeps_each_buckets_extremes(pieces):
    thinner, values = streams.Thinner(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "MAX_BUCKETS", 4)
        for piece in pieces:
            thinner.add(Points(np.arange(len(piece)) + len(values), np.array(piece)))
            values += piece
    x, y = thinner.points
    assert y.tolist() == [values[int(place)] for place in x]
    width = 2 ** math.ceil(math.log2(max(len(values) / 4, 2)))
    for start in range(0, len(values), width):
        kept, bucket = y[x // width == start // width], values[start : start + width]
        assert (kept.min(), kept.max()) == (min(bucket), max(bucket))


def test_rates_and_counters_are_known_by_name():
    exact = "lr lr/0 lr-AdamW actor_lr learning_rate learningRate tokens total_tokens global_step "
    exact += "num_input_tokens_seen epoch consumed_samples skip_count"
    noisy = "loss lr_loss loss_step acc_step tokens/s tokens_per_second step_time grad_norm clr 5"
    assert list(filter(is_rate_or_counter, [*exact.split(), *noisy.split()])) == exact.split()


def test_rates_and_counters_are_smoothed_neither_in_a_plot_nor_on_the_bar(
    tmp_path, picture, capsys
):
    rates = [0.0, 1.0, 0.75, 0.25]
    with traincore.Run(tmp_path, plugins={"console": {"smoothing": 0.5}}) as run:
        for rate in run.train(rates):
            run.log({"loss": run.step, "lr": rate, "bytes": 10.0 * run.step, "hit": run.step % 2})
    assert "loss 3.267  lr 0.25  bytes 40  hit 0.3333" in capsys.readouterr().err

    shown = picture(tmp_path, "-m", "train/*")
    assert [panel.smoothing for panel in shown.panels] == [0.9, 0, 0, 0.9]
    assert shown.panels[1].curves[tmp_path.name].line.y.tolist() == rates


def test_with_no_file_it_draws_in_the_terminal(sweep, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    result = call(plot, sweep, "--where", "run!=b", "-m", "val/loss")
    title, _, *rows, _, ticks, note, _, legend = result.stdout.splitlines()
    assert (title, ticks.split(), legend) == ("val/loss by step", ["2", "4", "6"], "* a   o c")
    assert note == "c: not finite, first at 4"
    assert re.fullmatch(r"│o+ +\*+│ 4", rows[0])
    assert re.fullmatch(r"│ {20,}\*+ {20,}│ 1", rows[-1])
    assert max(map(len, result.stdout.splitlines())) <= 60


def test_the_terminal_shows_a_spike_below_the_first_loss_and_a_lone_epoch_mean_last(tmp_path):
    with traincore.Run(tmp_path, plugins=[]) as run:
        for index in run.steps(1000):
            run.log({"loss": 6 if index == 500 else 1 + 8 * 0.9**index, "lr": 0.1})
    lines = call(plot, tmp_path).stdout.splitlines()
    titles = [line.split()[0] for line in lines if " by step" in line]
    assert titles == ["train/loss", "train/lr", "epoch/loss", "epoch/lr"]
    [spike] = [line for line in lines[2:10] if line[20:60].strip()]
    assert spike == lines[6]


def test_a_terminal_with_colours_gets_them_and_dots(sweep, picture):
    shown = picture(sweep, "--group-by", "lr", "-m", "val/loss")
    text = terminal.draw(shown, has_colors=True, encoding="utf-8")
    assert len(set(re.findall("\x1b\\[(3\\d)m[\u2801-\u28ff]", text))) == 2
    assert "lr=0.1: all its runs count only from 2 to 4" in text


def test_a_terminal_without_unicode_gets_letters_and_escapes(tmp_path):
    write(tmp_path, [(step, 0, "val", {"é損": step}) for step in (1, 2)], hparams={"lr": 1})
    runner, arguments = CliRunner(charset="latin-1"), [str(tmp_path), "--group-by", "lr"]
    title, rest = runner.invoke(plot, arguments).stdout.split("\n", 1)
    assert (title, rest[:3], rest.isascii()) == (r"val/é\u640d by step", "+--", True)
    assert r"val/é\u640d" in runner.invoke(runs, arguments).stdout


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "flags", ["", "--log-y --group-by lr", "--log-y --group-by lr -o {}/a.pdf"]
)
def test_odd_curves_are_drawn(tmp_path, flags):
    values = {"one\x1b": 1, "zero": 0.0, "nan": math.nan, "huge": -1e300, "tiny": 1e-300}
    for seed in 1, 2:
        write(tmp_path / str(seed), [(1, 0, "train", values)] * seed, hparams={"lr": "$\x1b"})
    result = call(plot, tmp_path, "-m", "*", *flags.format(tmp_path).split())
    if "-o" in flags:
        assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    else:
        assert result.stdout.count(" by step") == len(values)
        assert r"train/one\x1b" in result.stdout
