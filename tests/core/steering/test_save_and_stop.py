import os
import signal
import subprocess
import sys
import time

import pytest

import traincore
from support.processes import Child, wait_until
from support.steering import ask, command, count, meanwhile, messages, until_stopped
from support.training import Job, files_in, plain, timeless, train
from traincore import CheckpointError, ConfigError


def test_the_commands_reach_another_process_and_import_no_torch(tmp_path):
    def call(name):
        line = [sys.executable, "-X", "importtime", "-m", "traincore", name, tmp_path]
        done = subprocess.run(line, capture_output=True, text=True, check=True)
        assert "click" in done.stderr
        assert " torch" not in done.stderr
        return done.stdout

    with Child(until_stopped, tmp_path) as child:
        wait_until((tmp_path / ".step").exists)
        said = call("save")
        saved = traincore.load(tmp_path)
        assert said == f"Saved step {saved.step}: {saved.path}\n"
        said = call("stop")
        assert traincore.read_run(tmp_path).status == "stopped"
        child.wait()
    last = traincore.load(tmp_path)
    assert (child.code, child.result) == (0, ("stopped", last.step))
    assert said == f"Stopped {tmp_path} at step {last.step}.\n"
    assert last.state["weight"] == last.step > saved.step
    assert not (tmp_path / ".inbox").exists()


def test_a_run_that_was_saved_and_stopped_goes_on_exactly(tmp_path):
    job, asked = Job(plugins={"checkpoint": {}}), {}

    def trap(place, run):
        if place == "batch" and run.step in (3, 9):
            kind = "save" if run.step == 3 else "stop"
            asked[kind] = ask(run, getattr(traincore, kind), kind)

    train(tmp_path / "run", job, trap)
    saved, outcome = asked["save"].result(), asked["stop"].result()
    assert (saved.step, saved.path.name, saved.kept_for) == (3, "step-00000003", ("newest", "last"))
    assert (outcome, outcome.step, outcome.reason) == ("stopped", 9, "traincore stop")
    assert train(tmp_path / "run", job) == train(tmp_path / "unbroken", job) == plain(job)
    assert timeless(tmp_path / "run") == timeless(tmp_path / "unbroken")


def test_a_boundary_that_refuses_to_save_leaves_it_to_the_next(tmp_path):
    asked = []

    def on_step(run):
        if run.step == 1:
            asked.extend(ask(run, traincore.save, "save") for _ in range(2))
            wait_until(lambda: len(run._attempt._outputs.outside._arrived) == 2)
        if run.step < 3:
            run.cancel_checkpoint()

    count(tmp_path, 1, on_step=on_step)
    assert [each.result().step for each in asked] == [3, 3]


@pytest.mark.parametrize("name", ["save", "stop"])
def test_with_no_live_run_they_say_so_and_change_nothing(name, tmp_path):
    assert "is not a run's folder" in command(name, tmp_path).stderr
    count(tmp_path, 1)
    before, result = files_in(tmp_path), command(name, tmp_path)
    assert result.exit_code == 1
    assert "No run is live" in result.stderr
    assert files_in(tmp_path) == before
    assert "boundary" in command(name, "--help").stdout


def test_a_request_to_a_killed_attempt_never_reaches_the_next(tmp_path):
    with Child(until_stopped, tmp_path) as child:
        wait_until((tmp_path / ".step").exists)
        os.kill(child.pid, signal.SIGSTOP)
        with Child(traincore.stop, tmp_path):
            wait_until(lambda: messages(tmp_path, "stop"))
        saving = meanwhile(traincore.save, tmp_path)
        wait_until(lambda: messages(tmp_path, "save"))
    with pytest.raises(CheckpointError, match="ended as killed"):
        saving.result()
    assert "its status is killed" in command("stop", tmp_path).stderr
    assert messages(tmp_path, "stop")
    assert len(count(tmp_path, 2, on_step=lambda run: time.sleep(0.01))) == 10
    assert not (tmp_path / ".inbox").exists()


def test_a_stop_is_not_in_its_checkpoint_so_a_failure_after_it_stops_no_later_attempt(tmp_path):
    with pytest.raises(ZeroDivisionError), traincore.Run(tmp_path, plugins=["checkpoint"]) as run:  # noqa: PT012
        for _ in run.steps(5):
            stopping = meanwhile(command, "stop", tmp_path)
            wait_until(lambda: run._attempt._outputs.outside._arrived)
        raise ZeroDivisionError
    assert "ended as failed" in stopping.result().stderr
    with traincore.Run(tmp_path, plugins=["checkpoint"]) as run:
        assert list(run.steps(5)) == [1, 2, 3, 4]


def test_a_request_that_timed_out_is_withdrawn(tmp_path):
    def on_step(run):
        if run.step == 1:
            with pytest.raises(TimeoutError, match=r"did not stop within 0\.2 seconds"):
                meanwhile(traincore.stop, tmp_path, timeout=0.2).result()

    assert len(count(tmp_path, 1, on_step=on_step)) == 5


def test_what_cannot_be_done_is_refused(tmp_path):
    with traincore.Run(tmp_path, plugins=[]) as run:
        with pytest.raises(ConfigError, match=r"wait for itself.*request_checkpoint"):
            traincore.save(tmp_path)
        with pytest.raises(ConfigError, match="timeout must be"):
            traincore.stop(tmp_path, timeout=float("nan"))
        for _ in run.steps(1):
            saving = ask(run, traincore.save, "save")
        with pytest.raises(CheckpointError, match="no plugin that stores checkpoints"):
            saving.result()
        messages(tmp_path, "open")[0].unlink()  # the first release has no inbox
        with pytest.raises(ConfigError, match="older traincore"):
            meanwhile(traincore.save, tmp_path).result()
