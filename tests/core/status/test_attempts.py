"""`traincore.attempts` tells what each start did, and where its time went."""

import json
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

import traincore
from support.processes import Child, wait_until

FORMAT_1 = Path(__file__).parents[2] / "end_to_end" / "format-1"


def train(folder, *, crash_in=None, hang_in=None, **arguments):
    options = {"plugins": {"checkpoint": {"every_steps": 10}}, **arguments}
    with suppress(ZeroDivisionError), traincore.Run(folder, state={}, **options) as run:
        for _ in run.steps(40):
            if run.step == crash_in:
                raise ZeroDivisionError("the loss")
            if run.step == hang_in:
                signal.pause()


def hang_in(folder, step):
    train(folder, hang_in=step)


def steps_of(folder):
    found = traincore.attempts(folder)
    return [(each.outcome, each.from_step, each.to_step, each.lost_steps) for each in found]


def test_steps_that_were_finished_and_run_again_are_lost(tmp_path):
    train(tmp_path, crash_in=17)
    assert steps_of(tmp_path) == [("failed", 0, 16, 0)]
    train(tmp_path, crash_in=13)
    train(tmp_path, crash_in=11)
    train(tmp_path)
    assert steps_of(tmp_path) == [
        ("failed", 0, 16, 6),
        ("failed", 10, 12, 2),
        ("failed", 10, 10, 0),
        ("completed", 10, 40, 0),
    ]
    first, *_, last = traincore.attempts(tmp_path)
    assert (first.reason, first.resume_check) == ("ZeroDivisionError: the loss", None)
    assert first.kept_seconds == pytest.approx(first.training_seconds * 10 / 16, abs=1e-3)
    assert last.kept_seconds == last.training_seconds


def test_a_restart_loses_all_steps_and_a_start_that_only_evaluates_none(tmp_path):
    train(tmp_path, crash_in=17)
    with traincore.Run(tmp_path, state={}, plugins=["checkpoint"]) as run:
        list(run.evaluate([0]))
    assert steps_of(tmp_path) == [("failed", 0, 16, 0), ("completed", 10, 10, 0)]
    train(tmp_path, resume="restart", max_steps=5)
    assert [each.lost_steps for each in traincore.attempts(tmp_path)] == [16, 0, 0]


def test_a_killed_attempt_is_the_same_before_and_after_the_next_start(tmp_path):
    with Child(hang_in, tmp_path, 26) as child:
        wait_until(lambda: (tmp_path / ".step").exists() and steps_of(tmp_path)[0][2] == 25)
        wait_until(lambda: list(tmp_path.glob("checkpoints/step*20")))
        assert steps_of(tmp_path) == [("running", 0, 25, 0)]
        os.kill(child.pid, signal.SIGKILL)
        child.wait()
    (before,) = traincore.attempts(tmp_path)
    train(tmp_path)
    after, resumed = traincore.attempts(tmp_path)
    assert steps_of(tmp_path) == [("killed", 0, 25, 5), ("completed", 20, 40, 0)]
    assert (before.outcome, before.end) == ("killed", after.end)
    assert after.start < after.end < resumed.start
    assert resumed.between_seconds > 0


def test_what_changed_is_named_with_both_values(tmp_path):
    train(tmp_path, max_steps=1, hparams={"optimizer": {"lr": 0.1, "beta": float("nan")}})
    hparams = {"optimizer": {"lr": 0.2, "beta": float("nan")}, "note": "b"}
    train(tmp_path, max_steps=2, hparams=hparams)
    data = json.loads((file := tmp_path / "run.json").read_text())
    earlier, later = data["attempts"]
    earlier |= {"git": {"commit": "abc"}, "world_size": 4}
    earlier["versions"]["torch"], later["git"] = "2.6.0", {"commit": "def"}
    file.write_text(json.dumps(data))
    assert [each.changes for each in traincore.attempts(tmp_path)] == [
        {},
        {
            "hparams.optimizer.lr": (0.1, 0.2),
            "hparams.note": (None, "b"),
            "versions.torch": ("2.6.0", later["versions"]["torch"]),
            "commit": ("abc", "def"),
            "world_size": (4, 1),
        },
    ]


def test_the_time_of_a_slow_store_is_not_counted_as_training(tmp_path):
    class Slow:
        @traincore.hookimpl(wrapper=True)
        def save_checkpoint(self):
            time.sleep(0.1)
            return (yield)

        @traincore.hookimpl(wrapper=True)
        def load_checkpoint(self):
            time.sleep(0.2)
            return (yield)

    def start(max_steps):
        with traincore.Run(
            tmp_path, state={}, plugins=["checkpoint", Slow()], max_steps=max_steps
        ) as run:
            for _ in run.steps(9):
                run.request_checkpoint()

    began = time.time()
    start(3), start(4)
    wall = time.time() - began
    first, second = traincore.attempts(tmp_path)
    assert first.save_seconds >= 0.3
    assert (first.restore_seconds, first.between_seconds) == (0, 0)
    assert second.restore_seconds >= 0.2
    kinds = ("training", "save", "restore", "between")
    parts = [getattr(each, f"{kind}_seconds") for each in (first, second) for kind in kinds]
    assert sum(parts) <= wall + 0.01  # no second is counted twice


def test_a_folder_of_the_first_release_is_described(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    entries = json.loads((folder / "run.json").read_text())["attempts"]
    found = traincore.attempts(folder)
    assert [each.to_step for each in found] == [entry["step"] for entry in entries]
    assert all(each.changes == {} and each.save_seconds is None for each in found)


def test_a_damaged_entry_is_refused_by_name(tmp_path):
    train(tmp_path, max_steps=1)
    file = tmp_path / "run.json"
    file.write_text(file.read_text().replace('"start": "', '"start": "then '))
    with pytest.raises(traincore.HistoryError, match=r"run\.json cannot be read.*Restore"):
        traincore.attempts(tmp_path)
