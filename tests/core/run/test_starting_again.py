"""Starts of a run that evaluate, restart, meet a saved stop, or land in an empty pass."""

import os
import signal
import sys

import pytest
import torch

import traincore
from support.processes import Child, wait_until
from support.recording import Sink, rows
from support.scripts import INPUTS, CrashError, assert_exact, log_nothing_until_killed, start
from traincore import ConfigError, Run
from traincore.testing._memory_store import MemoryStore


def trains(epochs=2, then=None):
    def script(run, parts):
        for _ in run.epochs(epochs):
            for batch in run.train(parts.loader):
                parts.update(run, batch)
        if then:
            scores(*then)(run, parts)

    return script


def scores(name, value=1.0):
    def script(run, parts):
        for _ in run.evaluate([0], name):
            run.log({"score": value})

    return script


def evaluations(folder):
    kept = (row for row in rows(folder) if row[2] not in ("train", "epoch"))
    return [(step, phase, *values.values()) for step, _, phase, values in kept]


def test_evaluations_add_up_and_outlast_more_training(tmp_path):
    start(tmp_path, trains())
    for script in (scores("a"), scores("b"), scores("a"), scores("a", 2.0)):
        start(tmp_path, script)
    expected = [(12, "a", 1.0), (12, "b", 1.0), (12, "a", 2.0)]
    assert evaluations(tmp_path) == expected
    start(tmp_path, trains(3), crash_at=15)
    start(tmp_path, trains(3))
    assert evaluations(tmp_path) == expected
    assert [row[0] for row in rows(tmp_path) if row[2] == "train"] == [*range(1, 19)]


def test_the_training_scripts_own_test_is_kept_and_never_doubled(tmp_path):
    start(tmp_path, trains(then=["test"]), plugins=["csv"])
    for script in (scores("a"), scores("b"), trains(then=["test"]), trains(then=["c"])):
        start(tmp_path, script, plugins=["csv"])
        assert [each[1] for each in evaluations(tmp_path)].count("test") == 1
    assert sorted(each[1] for each in evaluations(tmp_path)) == ["a", "b", "c", "test"]
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 1 + len(rows(tmp_path))


def test_an_evaluation_that_fails_loses_no_earlier_one(tmp_path):
    def failing(run, parts):
        raise CrashError

    for script in (trains(then=["test"]), scores("a"), failing):
        start(tmp_path, script)
    assert [each[1] for each in evaluations(tmp_path)] == ["a", "test"]


@pytest.mark.parametrize("script", [scores("a"), trains(1)])
def test_a_start_that_does_not_reach_the_checkpoint_leaves_the_status(script, tmp_path):
    start(tmp_path, trains(), crash_at=11)
    assert start(tmp_path, script).outcome == "completed"
    assert traincore.read_run(tmp_path).status == "failed"
    start(tmp_path, trains())
    assert traincore.read_run(tmp_path).status == "completed"


def test_a_killed_attempt_gets_its_step_and_stays_killed_through_an_evaluation(tmp_path):
    with Child(log_nothing_until_killed, tmp_path, 7) as child:
        wait_until(lambda: (tmp_path / ".step").exists() and traincore.status(tmp_path).step == 6)
        wait_until(lambda: list(tmp_path.glob("checkpoints/step*")))
        os.kill(child.pid, signal.SIGKILL)
        child.wait()
    with Run(tmp_path, plugins=["checkpoint"]) as run:
        list(run.evaluate([0]))
    info = traincore.read_run(tmp_path)
    assert [(a["outcome"], a["step"]) for a in info.attempts] == [("killed", 6), ("completed", 4)]
    assert info.status == "killed"


def test_each_attempt_has_its_hparams_and_only_one_that_trains_changes_the_runs(tmp_path):
    for note, epochs, listed in (("a", 1, "a"), ("b", 1, "a"), ("c", 2, "c")):
        start(tmp_path, trains(epochs), hparams={"note": note})
        assert traincore.read_run(tmp_path).hparams == {"note": listed}
    assert [a["hparams"]["note"] for a in traincore.read_run(tmp_path).attempts] == ["a", "b", "c"]


def test_a_restart_begins_at_step_1_and_keeps_the_old_checkpoints(tmp_path):
    start(tmp_path / "run", trains())
    before = len(list(tmp_path.rglob("manifest.json")))
    start(tmp_path / "run", trains(), crash_at=6, resume="restart")
    assert len(list(tmp_path.rglob("manifest.json"))) == before + 1
    resumed = start(tmp_path / "run", trains(1))
    assert resumed.warnings == []
    assert resumed.same_as(start(tmp_path / "new", trains(1)))


@pytest.mark.parametrize("store", [MemoryStore(), None])
def test_a_restart_that_cannot_move_the_checkpoints_is_refused(store, tmp_path):
    with Run(tmp_path, plugins=[store or "checkpoint"]) as run:
        list(run.train("ab"))
    before = (tmp_path / "run.json").read_text()
    refused = Run(tmp_path, plugins=[store] if store else [], resume="restart")
    with pytest.raises(ConfigError, match="aside"), refused:
        pass
    assert (tmp_path / "run.json").read_text() == before


@pytest.mark.parametrize("stop_at", [5, 6, "epoch"])
def test_a_saved_stop_is_carried_out_once(stop_at, tmp_path):
    def script(run, parts, fails=False):
        for epoch in run.epochs(3):
            for batch in run.train(parts.loader):
                parts.update(run, batch)
                if run.step == stop_at:
                    run.request_stop("enough")
            if (epoch, stop_at) == (0, "epoch"):
                run.request_stop("enough")
        if fails:
            raise CrashError
        parts.evaluate(run, "test")

    start(tmp_path / "run", lambda run, parts: script(run, parts, fails=True))
    resumed = start(tmp_path / "run", script)
    assert resumed.same_as(start(tmp_path / "unbroken", script))
    assert (resumed.outcome, resumed.outcome.reason) == ("stopped", "enough")
    assert start(tmp_path / "run", script).outcome.step == 18


def draws_between_passes(run, parts):
    for _ in run.epochs(2):
        offsets = []
        for number in range(4):
            offsets.append(torch.rand(()))
            for batch in run.train(parts.loader):
                parts.update(run, batch + sum(offsets))
                if number == 1 and run.batch == 1:
                    break


def draws_between_loops(run, parts):
    trains(1)(run, parts)
    offset = torch.rand(())
    for batch in run.train(parts.loader):
        parts.update(run, batch + offset)
    offset += torch.rand(())
    for _ in run.epochs(7):
        for batch in run.train(parts.loader):
            parts.update(run, batch + offset)


@pytest.mark.parametrize("crashes", [(18,), (10, 15, 38)])
@pytest.mark.parametrize("script", [draws_between_passes, draws_between_loops])
def test_code_between_skipped_loops_draws_what_it_drew(script, crashes, tmp_path):
    assert_exact(tmp_path, script, *crashes)


def averaging(crash_after=None):
    def script(run, parts):
        for _ in run.epochs(3):
            losses = []
            for batch in run.train(parts.loader):
                parts.update(run, batch)
                losses.append(run.metrics["train/loss"])
            assert sum(losses) / len(losses) > 0
            if run.step == crash_after:
                raise CrashError

    return script


def land_in_an_empty_pass(folder, **options):
    start(folder, averaging(crash_after=12), **options)
    with pytest.raises(ZeroDivisionError) as failure:
        start(folder, averaging(), **options)
    assert "yields none" in failure.value.__notes__[0]


def test_after_failing_in_an_empty_pass_the_run_resumes_from_an_older_checkpoint(tmp_path):
    land_in_an_empty_pass(tmp_path / "run")
    resumed = start(tmp_path / "run", averaging())
    assert ["resuming from step-00000008" in each for each in resumed.warnings] == [True]
    assert resumed.same_as(start(tmp_path / "unbroken", averaging()))


def test_with_no_older_checkpoint_it_goes_on_at_the_next_epoch_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINCORE_CHECKPOINT__KEEP_LAST", "1")
    land_in_an_empty_pass(tmp_path)
    resumed = start(tmp_path, averaging())
    assert ["rest of epoch 1 is skipped" in each for each in resumed.warnings] == [True]
    assert resumed.outcome.step == 18


def test_running_out_of_memory_after_an_empty_pass_is_not_blamed_on_it(tmp_path):
    def script(run, parts):
        for _ in run.epochs(3):
            list(run.train(parts.loader))
            raise torch.OutOfMemoryError("CUDA out of memory")

    start(tmp_path, averaging(crash_after=12))
    with pytest.raises(torch.OutOfMemoryError):
        start(tmp_path, script)
    assert start(tmp_path, trains(3)).warnings == []


def test_a_script_that_was_changed_resumes_from_the_newest_again(tmp_path, monkeypatch):
    land_in_an_empty_pass(tmp_path / "run")
    (fixed := tmp_path / "train.py").write_text("# fixed")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(fixed), raising=False)
    assert start(tmp_path / "run", trains(3)).warnings == []


def accumulating(accumulate, epochs=3):
    def script(run, parts):
        for epoch in run.epochs(epochs):
            for index in run.train(range(6), accumulate=accumulate(epoch)):
                parts.update(run, INPUTS[index, None])

    return script


@pytest.mark.parametrize("first", [{"max_steps": 2}, {}])
def test_another_accumulate_is_named(first, tmp_path):
    start(tmp_path, accumulating(lambda _: 1, epochs=1), **first)
    [warning] = start(tmp_path, accumulating(lambda _: 2)).warnings
    assert "accumulate is 2, but the checkpoint was trained with 1" in warning


def test_a_schedule_of_accumulate_is_no_change(tmp_path):
    assert_exact(tmp_path, accumulating(lambda epoch: epoch + 1), 8, every=1000)


def test_sinks_are_given_the_hparams_that_are_in_force(tmp_path):
    for steps, rate in ((1, 0.1), (2, 0.5)):
        optimizer, sink = torch.optim.SGD([torch.ones(1)], rate), Sink()
        options = {"hparams": {"lr": rate}, "plugins": ["checkpoint", sink]}
        with Run(tmp_path, state={"optimizer": optimizer}, **options) as run:
            list(run.steps(steps))
    assert sink.info.hparams == {"lr": 0.1}
