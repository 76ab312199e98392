"""`traincore.status` tells a healthy run from a hung or a dead one, and when it will end."""

import os
import signal
import time

import pytest

import traincore
from support.processes import Child, wait_until
from traincore._status import status as status_module


class Unsized:
    def __iter__(self):
        return iter(range(10))


def epochs(run):
    for _ in run.epochs(3):
        yield from run.train(range(10), accumulate=4)


def unsized(run):
    for _ in run.epochs(3):
        yield from run.train(Unsized())


def two_passes(run):
    for _ in run.epochs(3):
        yield from run.train(range(2))
        yield from run.train(range(5))


def steps(run):
    yield from run.steps(12)


def own_epochs(run):
    for _ in range(3):
        yield from run.train(range(4))


@pytest.mark.parametrize(
    ("loop", "max_steps", "totals"),
    [
        (epochs, None, [9]),
        (epochs, 7, [7]),
        (epochs, 100, [9]),
        (unsized, None, [None, 30]),
        (two_passes, None, [6, 21]),
        (steps, None, [12]),
        (own_epochs, None, [None]),
        (own_epochs, 11, [11]),
    ],
)
def test_the_last_step_is_estimated_from_the_loops(tmp_path, loop, max_steps, totals):
    seen = []

    class Sink:
        @traincore.hookimpl
        def write_records(self, records):
            pass

        @traincore.hookimpl
        def handle_event(self, event):
            if isinstance(event, traincore.PassStarted):
                seen.append(event.total_steps)

    with traincore.Run(tmp_path, plugins=[Sink()], max_steps=max_steps) as run:
        list(loop(run))
    assert list(dict.fromkeys(seen)) == totals
    assert traincore.status(tmp_path).total_steps == totals[-1]


@pytest.mark.parametrize(("loop", "total"), [(epochs, 9), (steps, 12)])
def test_a_resume_in_mid_pass_expects_the_same_last_step(tmp_path, loop, total):
    for max_steps in (7, None):
        with traincore.Run(tmp_path, state={}, plugins=["checkpoint"], max_steps=max_steps) as run:
            list(loop(run))
    found = traincore.status(tmp_path)
    assert (found.status, found.step, found.total_steps) == ("completed", total, total)
    assert (found.seconds_left, found.phase, found.stalled) == (None, None, False)


def train_until_told(folder):
    options = {"checkpoint": {"monitor": "val/loss", "keep_best": 1}}
    with traincore.Run(folder, state={}, plugins=options) as run:
        for epoch in run.epochs(100_000):
            for _ in run.train(range(10)):
                time.sleep(0.01)
            for _ in run.evaluate([0]):
                run.log({"loss": abs(epoch - 1)})
                if (folder / "hang").exists():
                    signal.pause()


def test_a_live_run_that_hangs_and_is_killed(tmp_path, monkeypatch):
    def status_when(condition):
        wait_until(lambda: (tmp_path / "run.json").exists())
        return wait_until(lambda: condition(found := traincore.status(tmp_path)) and found)

    with Child(train_until_told, tmp_path) as child:
        live = status_when(lambda found: found.steps_per_second and found.step > 40)
        assert (live.status, live.pid, live.stalled) == ("running", child.pid, False)
        assert live.total_steps == 1_000_000
        assert live.steps_per_second < 120  # no step is shorter than its sleep
        assert live.seconds_left == (live.total_steps - live.step) / live.steps_per_second
        assert (live.best_checkpoint.step, live.newest_checkpoint.step >= 30) == (20, True)

        (tmp_path / "hang").touch()
        monkeypatch.setattr(status_module, "_STALLED_AFTER_SECONDS", 2)
        hung = status_when(lambda found: found.stalled)
        assert (hung.status, hung.phase) == ("running", "val")
        assert hung.seconds_since_step > 2

        os.kill(child.pid, signal.SIGKILL)
        child.wait()
    dead = traincore.status(tmp_path)
    assert (dead.status, dead.step, dead.seconds_left) == ("killed", hung.step, None)
    assert not dead.stalled


@pytest.mark.slow
def test_a_long_evaluation_is_no_stall(tmp_path, monkeypatch):
    monkeypatch.setattr(status_module, "_STALLED_AFTER_SECONDS", 1)
    with traincore.Run(tmp_path, plugins=[]) as run:
        list(run.steps(1))
        for _ in run.evaluate(range(10**9)):
            time.sleep(0.01)
            if ((found := traincore.status(tmp_path)).seconds_since_step or 0) > 3:
                break
    assert (found.step, found.phase, found.stalled) == (1, "val", False)


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(traincore.ConfigError, match="not a run's folder"):
        traincore.status(tmp_path)
