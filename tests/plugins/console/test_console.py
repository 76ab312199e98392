"""What the console says, read from a captured stream during real runs."""

import math
import re
import unicodedata

import pandas as pd
import pytest

import traincore
from traincore.testing import make_event, make_info
from traincore_console import Console
from traincore_console._line_limiter import LineLimiter
from traincore_console._progress_bar import ProgressBar


def start(folder, plugins=(), **options):
    plugins = {"console": options} | {name: {} for name in plugins}
    return traincore.Run(folder, plugins=plugins, strict=True)


def train(run, scores):
    for epoch in run.epochs(len(scores)):
        for loss in run.train([4.0, 2.0]):
            run.log({"loss": loss / (epoch + 1), "lr": 0.001})
        for _ in run.evaluate([0]):
            run.log({"acc": scores[epoch]})


def said(capsys):
    """The lines that stay, and the progress lines."""
    out, err = capsys.readouterr()
    assert out == ""
    lines = [re.sub(r"after \d+:\d+", "after T", line) for line in err.splitlines()]
    progress = [line for line in lines if re.search(r" \[\d\d:\d\d", line)]
    return [line for line in lines if line not in progress], progress


def test_a_line_per_evaluation_and_epoch_and_a_summary(tmp_path, capsys):
    with start(tmp_path) as run:
        train(run, [0.5, 0.9, 0.7])

    lines, progress = said(capsys)
    assert lines == [
        f"Starting {tmp_path}",
        "epoch 0  step 2  val/acc 0.5",
        "epoch 0  step 2  epoch/loss 3  epoch/lr 0.001",
        "epoch 1  step 4  val/acc 0.9",
        "epoch 1  step 4  epoch/loss 1.5  epoch/lr 0.001",
        "epoch 2  step 6  val/acc 0.7",
        "epoch 2  step 6  epoch/loss 1  epoch/lr 0.001",
        "Completed at step 6 after T",
        "  metric   last           lowest         highest",
        "  val/acc  0.7 (epoch 2)  0.5 (epoch 0)  0.9 (epoch 1)",
    ]
    smoothed = pd.Series([4, 2, 2, 1, 4 / 3, 2 / 3]).ewm(alpha=0.1, adjust=True).mean().iloc[-1]
    assert progress[-1].startswith("epoch 2/2 train 2/2 [")
    assert progress[-1].endswith(f"]  loss {smoothed:.4g}  lr 0.001")


def count_steps(run, count, step):
    for _ in run.steps(count):
        step()


def own_the_loop(run, count, step):
    while run.step < count:
        with run.train_step():
            step()


@pytest.mark.parametrize(("loop", "total"), [(count_steps, "/6"), (own_the_loop, "")])
def test_a_loop_that_counts_steps_names_no_epoch(tmp_path, capsys, loop, total):
    def step():
        run.log({"loss": 1.0})
        if run.step % 2 == 0:
            for _ in run.evaluate([0]):
                run.log({"acc": run.step})

    for count in (2, 6):
        with start(tmp_path, ["checkpoint"], interval=0) as run:
            loop(run, count, step)
        lines, progress = said(capsys)

    assert [line for line in lines if "val/acc" in line or "loss" in line] == [
        "step 4  val/acc 4",
        "step 6  val/acc 6",
        "  val/acc  6 (step 6)  2 (step 2)  6 (step 6)",
    ]
    assert all(line.startswith("train ") for line in progress)
    assert progress[-1].startswith(f"train 6{total} [")


def test_an_evaluation_in_a_step_loop_is_a_note_on_its_bar():
    bar, about = ProgressBar(), {"epoch": 0, "time": 0, "in_step_loop": True}
    bar.update(traincore.PassStarted(phase="train", step=10, batches=10, length=50, **about))
    bar.update(traincore.Progress(phase="val", step=20, batches=3, length=8, **about))
    line = bar.line(["loss 1"], columns=80, characters=None)
    assert re.fullmatch(r"train 20/50 \[.*\]  \(val 3/8\)  loss 1", line)


def test_a_resume_repeats_nothing_but_sums_up_everything(tmp_path, capsys):
    scores = [math.nan, 0.1, 0.9, 0.1, 0.5]
    with start(tmp_path, ["checkpoint"]) as run:
        train(run, scores[:3])
    checkpoint = said(capsys)[0][-1].removeprefix("Newest checkpoint: ")
    with start(tmp_path, ["checkpoint"]) as run:
        train(run, scores)

    lines, _ = said(capsys)
    assert lines[:4] == [
        f"Resuming {tmp_path} at step 6, epoch 2",
        f"  from {checkpoint}",
        "Resume unchecked: no step was run twice, so there was nothing to compare",
        "epoch 3  step 8  val/acc 0.1",
    ]
    assert lines[-2] == "  val/acc  0.5 (epoch 4)  0.1 (epoch 1)  0.9 (epoch 2)"


@pytest.mark.parametrize(
    ("second_batches", "line"),
    [
        (range(8), "Resume verified: steps 5, 6 ran as before the restart"),
        (range(1, 9), "Resume differs from the run before the restart: the warning says how"),
    ],
)
def test_a_resume_after_a_crash_says_once_how_its_check_went(
    tmp_path, capsys, second_batches, line
):
    def script(batches, crash_at):
        plugins = {"console": {}, "checkpoint": {"every_steps": 4}}
        with traincore.Run(tmp_path, plugins=plugins, strict=True) as run:
            for batch in run.train(batches):
                run.log({"loss": batch / (run.step - crash_at)})

    with pytest.raises(ZeroDivisionError):
        script(range(8), crash_at=7)
    assert not [each for each in said(capsys)[0] if each.startswith("Resume")]
    script(second_batches, crash_at=0)
    assert [each for each in said(capsys)[0] if each.startswith("Resume")] == [line]


def test_a_check_that_allowed_for_rounding_says_so(tmp_path, capsys):
    (tmp_path / "run.json").touch()
    (console := Console()).open_sink(make_info(tmp_path))
    facts = {"result": "verified", "steps": (5,), "has_rounding": True}
    console.handle_event(make_event(traincore.ResumeChecked, **facts))
    assert said(capsys)[0][-1] == (
        "Resume verified: step 5 ran as before the restart, apart from rounding in the weights"
    )


def test_a_failure_is_summed_up_with_its_cause(tmp_path, capsys):
    with pytest.raises(ZeroDivisionError), start(tmp_path) as run:  # noqa: PT012
        for divisor in run.train([1, 0]):
            run.log({"loss": 1 / divisor})

    assert said(capsys)[0][-1] == "Failed at step 2 after T: ZeroDivisionError: division by zero"


@pytest.mark.parametrize("keys", [["loss"], ["train/lo*"]])
def test_keys_choose_the_training_values(tmp_path, capsys, keys):
    with start(tmp_path, keys=keys, smoothing=0) as run:
        train(run, [0.5])

    lines, progress = said(capsys)
    assert lines[1:3] == ["epoch 0  step 2  val/acc 0.5", "epoch 0  step 2  epoch/loss 3"]
    assert progress[-1].endswith("]  loss 2")


@pytest.mark.parametrize("smoothing", [1, -0.1, 90])
def test_impossible_smoothing_is_refused_before_the_disk_is_touched(tmp_path, smoothing):
    with (
        pytest.raises(traincore.ConfigError, match=r"'smoothing'.*below 1"),
        start(tmp_path / "run", smoothing=smoothing),
    ):
        pass
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("losses", "shown"),
    [([8], "8"), ([8, 2], "4"), ([8, math.nan], "nan"), ([8, math.nan, math.inf, 2], "4")],
)
def test_the_average_starts_unbiased_and_goes_on_after_a_nan(tmp_path, capsys, losses, shown):
    with start(tmp_path, smoothing=0.5) as run:
        for loss in run.train(losses):
            run.log({"loss": loss})

    assert said(capsys)[1][-1].endswith(f"]  loss {shown}")


def test_text_tables_and_alerts(tmp_path, capsys):
    with start(tmp_path, max_lines=2) as run:
        run.log({"poem": traincore.Text("one\r\n\ttwo\nthree\nfour\n")})
        rows = [["猫", 1 / 3], ["dog", None], ["eel", 2]]
        run.log({"words": traincore.Table(rows, columns=["word", "score"])})
        run.log({"weights": traincore.Histogram([1.0, 2.0])})
        run.alert("the loss is rising\nlower the rate")

    assert said(capsys)[0][1:-1] == [
        "epoch 0  step 0  run/poem:",
        "  one",
        "      two",
        "  ... and 2 more lines",
        "epoch 0  step 0  run/words:",
        "  word  score",
        "  猫    0.3333",
        "  dog",
        "  ... and 1 more row",
        "epoch 0  step 0  ALERT: the loss is rising",
        "  lower the rate",
    ]


def test_users_text_brings_no_control_characters(tmp_path, capsys):
    odd = "a\x1b[2J\r\a\x9b\u202e{n}%s"
    with start(tmp_path / odd) as run:
        for _ in run.train([0]):
            table = traincore.Table([[odd]], columns=[odd])
            run.log({odd: 1.0, f"{odd}1": traincore.Text(odd), f"{odd}2": table})
            for _ in run.evaluate([0]):
                run.log({odd: 1.0})
            run.alert(odd)
            run.request_stop(odd)

    text = capsys.readouterr().err
    assert {c for c in text if unicodedata.category(c).startswith("C")} == {"\n"}
    assert text.count(r"a\x1b[2J\r\x07\x9b\u202e{n}%s") >= 11


def test_a_flood_is_bounded_and_counted_and_hides_no_result(tmp_path, capsys):
    with start(tmp_path) as run:
        for _ in run.train(range(5000)):
            run.log({"loss": 1.0, "note": traincore.Text("again")})
        for _ in run.evaluate([0]):
            run.log({"acc": 0.5})

    lines, progress = said(capsys)
    skipped = re.findall(r"came too fast to show: (\d+)", "\n".join(lines))
    assert lines.count("  again") + sum(map(int, skipped)) == 5000
    assert len(lines) < 1200
    assert len(progress) <= 3
    assert any(line.endswith("step 5000  val/acc 0.5") for line in lines)


def test_the_limit_on_lines_refills_with_time():
    now = 0
    limiter = LineLimiter("results", clock=lambda: now)
    assert sum(len(limiter.allow(lambda: ["line"])) for _ in range(1003)) == 1000
    now = 1
    assert limiter.allow(lambda: ["line"]) == ["(results that came too fast to show: 3)", "line"]


def bar_at(batches, length, *, resumed_at=0):
    bar = ProgressBar()
    facts = {"step": 1, "epoch": 2, "epochs": 10, "phase": "train", "length": length}
    bar.update(traincore.PassStarted(time=100, batches=resumed_at, **facts))
    bar.update(traincore.Progress(time=110, batches=batches, **facts))
    return bar


@pytest.mark.parametrize(
    ("bar", "columns", "line"),
    [
        (bar_at(50, 100), 99, " 50%|#####     | 50/100 [00:10<00:10,  5.00it/s]  a 0.25  b 1234"),
        (bar_at(50, 100), 66, " 50%|#####     | 50/100 [00:10<00:10]  a 0.25"),
        (bar_at(50, 100), 20, " 50%"),
        (bar_at(90, 100, resumed_at=80), 55, " 90%|######### | 90/100 [00:10<00:10]"),
        (bar_at(50, None), 99, "50 [00:10,  5.00it/s]  a 0.25  b 1234"),
        (bar_at(50, 3), 30, "50 [00:10]"),
    ],
    ids=["wide", "whole values only", "narrow", "resumed", "no length", "untrue length"],
)
def test_the_bar(bar, columns, line):
    assert (
        bar.line(["a 0.25", "b 1234"], columns=columns, characters=" #")
        == f"epoch 2/9 train {line}"
    )
