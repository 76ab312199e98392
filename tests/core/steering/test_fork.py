import itertools
import shutil

import pytest

import traincore
from support.processes import run_child
from support.steering import command, count, killed_at_operation, report_at, reported, steps_of
from support.training import Job, files_in, plain, timeless, timeless_csv, train
from traincore import ConfigError


def test_a_fork_goes_on_exactly_with_its_parent_gone(tmp_path, caplog):
    parent, new = tmp_path / "parent", tmp_path / "runs" / "new"
    plugins = {"csv": {}, "checkpoint": {"every_steps": 2, "keep_last": 99}}
    for max_steps in (5, None):
        train(parent, Job(plugins=plugins, options={"max_steps": max_steps, "hparams": {"a": 1}}))
    before, rows, csv = files_in(parent), timeless(parent), timeless_csv(parent)
    result, parents_id = (
        command("fork", parent, new, "--at-step", 10),
        traincore.read_run(parent).id,
    )
    assert files_in(parent) == before
    shutil.rmtree(parent)

    run = traincore.read_run(new)
    assert run.id != parents_id
    assert run.id in result.stdout
    assert (run.parent["id"], run.parent["step"], run.hparams) == (parents_id, 10, {"a": 1})
    assert (steps_of(new), traincore.status(new).step, traincore.attempts(new)) == ([10], 10, [])
    kept = [row for row in rows if row[1] <= 10]
    assert timeless(new) == kept
    assert len(timeless_csv(new)) == len(kept) + 1
    assert command("checkpoints", "verify", new).exit_code == command("runs", new).exit_code == 0
    assert command("status", new).exit_code == command("attempts", new).exit_code == 0

    assert train(new, job := Job(plugins=plugins, options={"hparams": {"a": 1}})) == plain(job)
    assert (timeless(new), timeless_csv(new)) == (rows, csv)
    assert (traincore.read_run(new).id, traincore.read_run(new).parent) == (run.id, run.parent)
    assert not caplog.messages


def test_a_live_parent_gives_its_reports_and_its_skip_and_so_does_a_fork(tmp_path):
    def on_step(run):
        if run.step == 9:
            traincore.fork(tmp_path / "a", tmp_path / "b", 4)

    count(tmp_path / "a", resume="restart")
    report_at(tmp_path / "a", 3)
    traincore.rewind(tmp_path / "a", 2)
    count(tmp_path / "a")
    for step in (4, 5, 1):
        report_at(tmp_path / "a", step)
    traincore.rewind(tmp_path / "a", 4, skip_batches=2)
    expected = count(tmp_path / "a", on_step=on_step)
    traincore.fork(tmp_path / "b", tmp_path / "c", 4)
    assert count(tmp_path / "b") == count(tmp_path / "c") == expected
    assert [step for step, _ in reported(tmp_path / "c")] == [4, 1]
    traincore.rewind(tmp_path / "c", 4)
    assert count(tmp_path / "c") == list(range(20))


def test_a_fork_of_a_run_that_stopped_itself_trains_on(tmp_path):
    count(tmp_path / "a", on_step=lambda run: run.step == 3 and run.request_stop())
    traincore.fork(tmp_path / "a", tmp_path / "b", 3)
    assert count(tmp_path / "b") == list(range(20))


def test_what_is_refused_leaves_nothing(tmp_path):
    count(parent := tmp_path / "a", 1)
    (tmp_path / "file").touch()
    before = files_in(tmp_path)
    for new, step, text in [
        (tmp_path / "b", 3, "The steps are 2, 4, 5"),
        (tmp_path, 2, "not an empty folder"),
        (tmp_path / "file", 2, "not an empty folder"),
        (tmp_path / "file/b", 2, "Cannot make the run"),
        (parent / "b", 2, "inside the parent"),
    ]:
        with pytest.raises(ConfigError, match=text):
            traincore.fork(parent, new, step)
    assert files_in(tmp_path) == before


def test_a_kill_at_any_point_leaves_a_whole_fork_or_none(tmp_path):
    count(parent := tmp_path / "a", 1)
    before, outcomes = files_in(parent), set()
    for nth in itertools.count(1):
        new = tmp_path / str(nth)
        child = run_child(killed_at_operation, nth, traincore.fork, parent, new, 2)
        outcomes.add(new.exists())
        if not new.exists():
            traincore.fork(parent, new, 2)
            assert not (tmp_path / f".{nth}.forking").exists()
        assert count(new, 1) == list(range(5))
        assert timeless_csv(new) == timeless_csv(parent)
        if child.code == 0:
            break
        assert child.code == -9, child.output
    assert (outcomes, files_in(parent)) == ({False, True}, before)
