"""`traincore status` and `traincore attempts`, and the console's estimate for the whole run."""

import json
import re
from contextlib import suppress

import pytest
from click.testing import CliRunner

import traincore
from traincore import PassStarted, Progress
from traincore._cli import main
from traincore_console._durations import duration
from traincore_console._progress_bar import ProgressBar


def train(folder, crash_in=None, plugins=(), **hparams):
    options = {name: {} for name in plugins} | {"checkpoint": {"monitor": "val/loss"}}
    run = traincore.Run(folder, state={}, hparams=hparams, plugins=options)
    with suppress(ValueError), run:
        for epoch in run.epochs(3):
            for _ in run.train(range(10)):
                if run.step == crash_in:
                    raise ValueError("bad \x1b[2J batch")
            for _ in run.evaluate([0]):
                run.log({"loss": abs(epoch - 1)})


def call(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def folder(tmp_path):
    train(tmp_path, crash_in=15, note="a")
    train(tmp_path, note="b\n")
    return tmp_path


def test_attempts_has_a_row_for_each_and_ends_with_the_share_that_was_kept(folder):
    header, failed, cause, completed, change, share = call("attempts", folder).splitlines()
    assert header.split()[:4] == ["attempt", "outcome", "steps", "lost"]
    assert failed.split()[:4] == ["1", "failed", "1-14", "4"]
    assert cause == r"  cause: ValueError: bad \x1b[2J batch"
    assert completed.split()[:5] == ["2", "completed", "11-30", "0", "verified"]
    assert change == r'  changed hparams.note: "a" -> "b\n"'
    assert re.fullmatch(r"\d+% of the wall time of .* made progress that was kept\.", share)
    listed = json.loads(call("attempts", folder, "--json"))
    assert [(each["steps"], each["lost_steps"]) for each in listed] == [(14, 4), (20, 0)]


def test_the_share_counts_lost_steps_saves_restores_and_the_queue(folder):
    data = json.loads((file := folder / "run.json").read_text())
    times = [("00:00", "02:30", 600, 0), ("04:00", "07:00", 1200, 600)]
    for attempt, (start, end, saves, restore) in zip(data["attempts"], times, strict=True):
        attempt |= {"start": f"2030-01-01T{start}:00+00:00", "end": f"2030-01-01T{end}:00+00:00"}
        attempt |= {"save_seconds": saves, "restore_seconds": restore}
    file.write_text(json.dumps(data))
    *_, completed, _, share = call("attempts", folder).splitlines()
    assert re.split(r"  +", completed)[-4:] == [
        "1 h 20 min",
        "10 min 0 s",
        "2 h 40 min",
        "20 min 0 s",
    ]
    # Of 420 minutes: 140 of the first attempt, less its 4 lost steps in 14, and 160.
    assert share == "62% of the wall time of 7 h 0 min made progress that was kept."


def test_status_names_the_step_and_both_checkpoints(folder):
    lines = call("status", folder).splitlines()
    assert lines[0] == "Completed at step 30 of 30"
    assert re.fullmatch(r"Newest checkpoint: .*step-0*30-epoch-0*2", lines[-2])
    assert re.fullmatch(r"Best checkpoint: .*step-0*20-epoch-0*1", lines[-1])
    found = json.loads(call("status", folder, "--json"))
    assert (found["status"], found["step"], found["total_steps"]) == ("completed", 30, 30)
    assert (found["newest_checkpoint"]["step"], found["best_checkpoint"]["step"]) == (30, 20)
    assert 0 <= found["seconds_since_step"] < 600


def test_the_end_summary_names_the_best_checkpoint(tmp_path, capsys):
    train(tmp_path, plugins=["console"])
    assert re.search(r"^Best checkpoint: .*step-0*20-epoch-0*1$", capsys.readouterr().err, re.M)


@pytest.mark.parametrize(
    ("total_steps", "speed", "times"),
    [(1000, 2.0, "[00:10<08:15,"), (1000, None, "[00:10<16:30,"), (None, 2.0, "[00:10<01:30,")],
)
def test_the_bar_tells_the_time_left_of_the_whole_run(total_steps, speed, times):
    bar, facts = ProgressBar(), {"epoch": 0, "phase": "train", "length": 100}
    bar.update(PassStarted(step=0, time=0, batches=0, total_steps=total_steps, **facts))
    facts |= {"total_steps": total_steps, "steps_per_second": speed}
    bar.update(Progress(step=10, time=10, batches=10, **facts))
    assert times in bar.line([], columns=100, characters=None)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(None, "?"), (0, "0.0 s"), (59.96, "1 min 0 s"), (3725, "1 h 2 min"), (200_000, "2 d 7 h")],
)
def test_durations(seconds, text):
    assert duration(seconds) == text
