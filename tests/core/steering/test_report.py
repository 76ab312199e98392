import itertools
import json
import shutil
import threading

import numpy as np
import pytest
import torch

import traincore
from support import tensorboard_reader
from support.processes import run_child, wait_until
from support.recording import Sink
from support.steering import count, crash_at, killed_at_operation, meanwhile, report_at, reported
from support.training import files_in, timeless_csv
from traincore import ConfigError, LogError

SCORE = {"score": 0.5}


def in_csv(folder):
    return [(int(row[0]), float(row[-1])) for row in timeless_csv(folder) if "bench" in row]


def is_unbroken(folder):
    numbers = [each.number for each in traincore.history(folder)]
    return (
        numbers == list(range(1, len(numbers) + 1))
        and len(timeless_csv(folder)) == len(numbers) + 1
    )


def report_and_wait(run, step):
    traincore.report(run.folder, SCORE, step=step, name="bench")
    wait_until(lambda: run._attempt._outputs.outside._reports)


def test_a_finished_run_gets_it_in_its_history_and_its_local_logs_at_once(tmp_path):
    count(tmp_path, extra=["tensorboard"])
    traincore.report(tmp_path, {"a": torch.tensor([3]), "b": np.float32(0.5)}, step=7, name="bench")
    last = traincore.history(tmp_path)[-1]
    assert (last.step, last.epoch, last.phase, last.values) == (7, 1, "bench", {"a": 3, "b": 0.5})
    assert in_csv(tmp_path) == [(7, 0.5)]
    assert traincore.read_run(tmp_path).status == "completed"
    assert len(traincore.read_run(tmp_path).attempts) == 1

    assert len(count(tmp_path, 5, extra=["tensorboard", sink := Sink()])) == 25
    assert [each.step for each in sink.records if each.phase == "bench"] == [7]
    assert in_csv(tmp_path) == [(7, 0.5)]
    assert is_unbroken(tmp_path)


def test_a_live_run_writes_it_and_a_resume_keeps_it_if_it_keeps_its_step(tmp_path, caplog):
    def on_step(run):
        if run.step in (3, 7, 8, 9):  # the only checkpoint is at step 5
            report_and_wait(run, {3: 2, 7: 1, 8: 5, 9: 6}[run.step])
        crash_at(10)(run)

    with pytest.raises(ZeroDivisionError):
        count(tmp_path, on_step=on_step, every_steps=None, extra=["tensorboard", sink := Sink()])
    assert [each.step for each in sink.records if each.phase == "bench"] == [2, 1, 5, 6]
    for step in (7, 12):  # the first of these crashes before it saves
        with pytest.raises(ZeroDivisionError):
            count(tmp_path, on_step=crash_at(step), every_steps=None, extra=["tensorboard"])
    count(tmp_path, extra=["tensorboard"])
    assert reported(tmp_path) == [(2, SCORE), (1, SCORE), (5, SCORE)]
    assert reported(tmp_path, attempt=1)[-1] == (6, SCORE)
    assert in_csv(tmp_path) == [(2, 0.5), (1, 0.5), (5, 0.5)]
    assert is_unbroken(tmp_path)
    assert not (tmp_path / ".inbox").exists()
    assert not caplog.messages


def test_tensorboard_loses_no_step_when_a_resume_keeps_a_report_as_its_last_record(tmp_path):
    def on_step(run):
        if run.step == 8:
            report_and_wait(run, 2)
        crash_at(9)(run)

    with pytest.raises(ZeroDivisionError):
        count(tmp_path, on_step=on_step, extra=["tensorboard"])
    count(tmp_path, extra=["tensorboard"])
    curves = tensorboard_reader.read_scalars(tmp_path)
    assert [point[0] for point in curves["train/batch"]] == list(range(1, 21))
    assert [point[0] for point in curves["bench/score"]] == [2]


def test_starts_that_train_nothing_neither_lose_nor_repeat_it(tmp_path):
    def evaluate():
        with traincore.Run(tmp_path, plugins=["checkpoint", "csv"]) as run, run.evaluation("test"):
            run.log({"loss": 1})

    def train():
        with traincore.Run(tmp_path, plugins=["checkpoint", "csv"]) as run:
            list(run.train(range(3)))
            with run.evaluation("bench"):
                run.log({"own": 1})

    train()
    for index, start in enumerate([train, evaluate, evaluate, train, train], 1):
        traincore.report(tmp_path, {"score": index}, step=3, name="bench")
        start()
        found = sorted(repr(values) for _, values in reported(tmp_path))
        assert found == ["{'own': 1}", *(repr({"score": n + 1}) for n in range(index))]


def test_it_follows_a_frame_that_a_kill_tore(tmp_path, caplog):
    count(tmp_path / "run", 1)
    journal = "history/attempt-0001.journal"
    whole = (tmp_path / "run" / journal).read_bytes()
    frame = whole[whole.rindex(b"\xf7TCJ") :]
    for size in (2, 20, 28, len(frame) - 1):
        folder = shutil.copytree(tmp_path / "run", tmp_path / str(size))
        shutil.rmtree(folder / "sinks")
        (folder / "metrics.csv").unlink()
        (folder / journal).write_bytes(torn := whole[: len(whole) - len(frame) + size])
        report_at(folder, 2)
        report_at(folder, 3)
        assert reported(folder) == [(2, SCORE), (3, SCORE)]
        assert is_unbroken(folder)
        assert (folder / journal).read_bytes().startswith(torn)
    assert not caplog.messages


def test_many_at_once_beside_starts_of_the_run_each_arrive_once(tmp_path):
    count(tmp_path, 1)

    def report_some(job):
        for step in range(4):
            traincore.report(tmp_path, {"job": job}, step=step, name="bench")

    jobs = [meanwhile(report_some, job) for job in range(3)]
    for epochs in range(2, 5):
        count(tmp_path, epochs)
    assert [job.result() for job in jobs] == [None] * 3
    found = sorted((step, values["job"]) for step, values in reported(tmp_path))
    assert found == list(itertools.product(range(4), range(3)))
    assert is_unbroken(tmp_path)


def test_a_start_waits_for_a_brief_change(tmp_path, monkeypatch):
    count(tmp_path, 1)
    monkeypatch.setattr("traincore._folder.run_file._LOCK_TIMEOUT", 0.05)
    started = threading.Event()
    with traincore.lock_run(tmp_path, brief=True):
        run = meanwhile(count, tmp_path, 2, on_step=lambda run: started.set())
        assert not started.wait(0.5)
    assert len(run.result()) == 10


def test_a_kill_at_any_point_of_a_report_or_of_the_next_start_leaves_it_once(tmp_path):
    count(tmp_path / "run", 1)
    report_at(tmp_path / "run", 1)
    outcomes = set()
    for function, arguments in ((report_at, [2]), (count, [1])):
        for nth in itertools.count(1):
            folder = shutil.copytree(tmp_path / "run", tmp_path / f"{function.__name__}-{nth}")
            child = run_child(killed_at_operation, nth, function, folder, *arguments)
            count(folder, 1)
            outcomes.add(tuple(step for step, _ in reported(folder)))
            assert is_unbroken(folder)
            if child.code == 0:
                break
            assert child.code == -9, child.output
    assert outcomes == {(1,), (1, 2)}


@pytest.mark.parametrize(
    ("values", "options", "error", "text"),
    [
        (SCORE, {"step": 6}, ConfigError, "is at step 5, so it takes no report for step 6"),
        (SCORE, {"step": -1}, ConfigError, "step must be a whole number"),
        (SCORE, {"name": "train"}, ConfigError, "cannot be named 'train'"),
        (SCORE, {"name": "a/b"}, ConfigError, "no slash"),
        ({}, {}, LogError, "mapping of 1 to"),
        ({"": 1}, {}, LogError, "not empty"),
        ({"a": "text"}, {}, LogError, "Cannot report 'a'"),
        ({"a": traincore.Text("a")}, {}, LogError, "no media"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(values, options, error, text, tmp_path):
    count(tmp_path, 1)
    before = files_in(tmp_path)
    with pytest.raises(error, match=text):
        traincore.report(tmp_path, values, **{"step": 1, **options})
    with pytest.raises(ConfigError, match="not a run's folder"):
        traincore.report(tmp_path / "absent", SCORE, step=1)
    assert files_in(tmp_path) == before


def test_a_damaged_report_costs_only_itself(tmp_path, caplog):
    count(tmp_path, 1)
    sound = {"step": 1, "epoch": 0, "time": 1.0, "name": "bench", "values": SCORE}
    broken = [{"values": {"a": "b"}}, {"step": 1.5}, {"values": {"a": 2**70}}, {"values": [1]}]
    texts = ["", "[]", *(json.dumps(sound | change) for change in [*broken, {}])]
    (tmp_path / ".inbox").mkdir()
    for index, text in enumerate(texts):
        (tmp_path / ".inbox" / f"{index}.report").write_text(text)
    count(tmp_path, 2)
    assert reported(tmp_path) == [(1, SCORE)]
    assert ["is damaged" in each for each in caplog.messages] == [True] * 6
