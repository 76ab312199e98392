"""`traincore runs` and `traincore plot`, on real runs."""

import json
import math
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from PIL import Image

import traincore
from traincore_console._plot import plot
from traincore_console._runs import runs

LOSSES = [4.0, 2.0, 3.0]


def train(folder, hparams, scores):
    with traincore.Run(folder, hparams=hparams, plugins=[]) as run:
        for epoch in run.epochs(len(scores)):
            for loss in run.train(LOSSES):
                run.log({"loss": loss})
            for _ in run.evaluate([0]):
                run.log({"acc": scores[epoch]})


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    train(folder / "a", {"seed": 0, "optim": {"lr": 0.00100001}}, [0.9, 0.6])
    train(folder / "b", {"seed": 0, "optim": {"lr": 0.001}, "note": "x\x1b"}, [0.7])
    train(folder / "old/c", {"seed": 0, "optim": {"lr": 10}}, [0.1, math.nan])
    return folder


def call(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def listed(*arguments):
    return json.loads(call(runs, *arguments, "--json").stdout, parse_constant=pytest.fail)


def test_runs_shows_the_hparams_that_differ(sweep):
    assert call(runs, sweep).stdout.splitlines() == [
        r"run    status     step  optim.lr    note   val/acc",
        r"a      completed  6     0.00100001         0.6",
        r"b      completed  3     0.001       x\x1b  0.7",
        r"old/c  completed  6     10                 nan",
    ]


def test_runs_as_json_with_chosen_metrics(sweep):
    assert listed(sweep, "-m", "loss", "-m", "val/acc:max", "-m", "val/*")[2] == {
        "run": "old/c",
        "path": str(sweep / "old/c"),
        "status": "completed",
        "step": 6,
        "hparams": {"seed": 0, "optim.lr": 10},
        "metrics": {"train/loss": 3.0, "epoch/loss": 3.0, "val/acc:max": 0.1, "val/acc": "nan"},
    }


@pytest.mark.parametrize(
    ("options", "order"),
    [
        (["val/acc"], ["a", "b", "old/c"]),
        (["val/acc", "--reverse"], ["b", "a", "old/c"]),
        (["acc:max"], ["old/c", "b", "a"]),
        (["optim.lr"], ["b", "a", "old/c"]),
        (["note", "--reverse"], ["b", "a", "old/c"]),
        (["step"], ["b", "a", "old/c"]),
    ],
)
def test_runs_sorts_with_blanks_last(sweep, options, order):
    assert [row["run"] for row in listed(sweep, "--sort", *options)] == order


def test_runs_tells_the_live_from_the_dead_and_the_damaged(tmp_path, caplog):
    with traincore.Run(tmp_path / "live", plugins=[]):
        shutil.copytree(tmp_path / "live", tmp_path / "dead")  # as a kill would leave it
        (tmp_path / "damaged").mkdir()
        (tmp_path / "damaged/run.json").write_text("{")
        (tmp_path / "loop").symlink_to(tmp_path)
        statuses = {row["run"]: row["status"] for row in listed(tmp_path)}

    assert statuses == {"damaged": "unreadable", "dead": "killed", "live": "running"}
    assert "damaged/run.json cannot be read" in caplog.text


@pytest.fixture
def figures(monkeypatch):
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (saved.append(f), save(f, *a, **k)))
    return saved


def test_plot_smooths_the_training_curve_over_the_raw_one(sweep, tmp_path, figures):
    call(plot, sweep / "a", sweep / "b", "--smoothing", 0.5, "-o", tmp_path / "curves.png")

    assert Image.open(tmp_path / "curves.png").format == "PNG"
    panels = {axes.get_title(): axes.lines for axes in figures[0].axes}
    assert list(panels) == ["train/loss", "val/acc", "epoch/loss"]
    raw, smoothed, _, _ = panels["train/loss"]
    assert raw.get_xydata().tolist() == [list(point) for point in enumerate(LOSSES * 2, start=1)]
    assert smoothed.get_ydata() == pytest.approx(list(pd.Series(LOSSES * 2).ewm(alpha=0.5).mean()))
    assert [line.get_xydata().tolist() for line in panels["val/acc"]] == [
        [[3, 0.9], [6, 0.6]],
        [[3, 0.7]],
    ]


def test_plot_draws_names_as_they_are(tmp_path, figures):
    folder, name = tmp_path / r"_$\b$--", r"$\nonsense$ <b>--" + "\x1b"
    with traincore.Run(folder, plugins=[]) as run:
        for value in run.train([1.0, math.inf, math.nan, 2.0]):
            run.log({name: value, "other": 1})
    call(plot, folder, "-m", f"train/{name}", "--log-y", "-o", tmp_path / "curves.SVG")

    assert ElementTree.parse(tmp_path / "curves.SVG").getroot().tag.endswith("svg")
    assert [axes.get_title() for axes in figures[0].axes] == [r"train/$\nonsense$ <b>--\x1b"]
    assert [text.get_text() for text in figures[0].legends[0].get_texts()] == [folder.name]


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (runs, "{empty}", "holds no run"),
        (runs, "{sweep} -m val/ac", "metric 'val/ac'. Did you mean 'val/acc'"),
        (runs, "{sweep} --sort lr", "Cannot sort by 'lr'.*optim.lr"),
        (runs, "{sweep} --sort loss", "Choose from: train/loss, epoch/loss"),
        (plot, "{empty} -o {empty}/x.png", "is not a run's folder"),
        (plot, "{sweep}/a -m f1 -o {empty}/x.png", "metric 'f1'.*train/loss, val/acc"),
        (plot, "{sweep}/a -o {empty}/x.jpg", "x.jpg. End its name with .png or .svg"),
        (plot, "{sweep}/a -m acc -o {empty}/no/x.png", "Cannot write .*no/x.png"),
    ],
)
def test_a_bad_argument_is_named(sweep, tmp_path, command, arguments, message):
    with pytest.raises(traincore.ConfigError, match=message):
        call(command, *(word.format(sweep=sweep, empty=tmp_path) for word in arguments.split()))
    assert list(tmp_path.iterdir()) == []


def traincore_without(modules, *arguments):
    code = f"import runpy, sys; sys.modules |= dict.fromkeys({modules}); "
    code += "runpy.run_module('traincore', run_name='__main__')"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_the_commands_are_installed_and_need_no_torch(sweep, tmp_path):
    assert "old/c" in traincore_without(["torch", "matplotlib"], "runs", sweep).stdout
    arguments = ["plot", sweep / "a", "-o", tmp_path / "a.png"]
    refused = traincore_without(["torch", "matplotlib"], *arguments)
    assert refused.returncode != 0
    assert refused.stderr.count("\n") == 1
    assert "pip install matplotlib" in refused.stderr
    assert traincore_without(["torch"], *arguments).returncode == 0
    assert (tmp_path / "a.png").exists()
