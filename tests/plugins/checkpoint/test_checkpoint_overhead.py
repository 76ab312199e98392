"""`max_overhead`, on a clock that only the tests' steps and saves advance."""

import math
import threading
import time

import pytest
import torch

import traincore
from support.overlap import WIDTH, by_overhead_on_ranks, late_copies
from support.ranks import results, run_ranks
from traincore_checkpoint import _contents, _overlap
from traincore_checkpoint._directory import CheckpointDirectory


class Clock:
    """Stands in for the module `time`."""

    now = cpu = 0.0
    save_takes = 1.0
    time = staticmethod(time.time)

    def monotonic(self):
        return self.now

    perf_counter = monotonic

    def thread_time(self):
        return self.cpu


@pytest.fixture
def clock(monkeypatch):
    clock, prepare = Clock(), _contents.prepare_files
    for module in ("_overhead", "_schedule", "_overlap"):
        monkeypatch.setattr(f"traincore_checkpoint.{module}.time", clock)
    for module in ("_run.run", "_loop.timers", "_loop.loop"):
        monkeypatch.setattr(f"traincore.{module}.time", clock)

    def slow_prepare(*arguments, **options):
        clock.now += clock.save_takes
        return prepare(*arguments, **options)

    monkeypatch.setattr(_contents, "prepare_files", slow_prepare)
    return clock


def saves(folder, clock, each_step=lambda run: run.checkpoints(), state=None, **options):
    """Forty steps of a second each, in epochs of four. Returns each save's cost by its step."""
    costs, plugins = {}, {"checkpoint": {"max_overhead": 0.1, **options}}
    with traincore.Run(folder, state=state or {}, plugins=plugins) as run:
        run.on("checkpoint_saved")(
            lambda checkpoint: costs.update({checkpoint.step: checkpoint.cost})
        )
        for _ in run.epochs(10):
            for _ in run.train(range(4)):
                clock.now += 1
                each_step(run)
    return costs


@pytest.mark.parametrize("background", [True, False])
def test_it_saves_as_often_as_the_share_allows_and_not_at_every_epoch(tmp_path, clock, background):
    assert saves(tmp_path, clock, background=background) == dict.fromkeys([1, 11, 21, 31, 40], 1)


def test_the_interval_follows_the_cost(tmp_path, clock):
    def get_cheaper(run):
        run.checkpoints()
        clock.save_takes = 2 if run.step < 10 else 0.5

    assert list(saves(tmp_path, clock, get_cheaper)) == [1, 21, 26, 31, 36, 40]


def test_other_saves_are_made_and_put_off_the_next(tmp_path, clock):
    assert list(saves(tmp_path / "steps", clock, every_steps=15)) == [1, 11, 15, 30, 40]
    assert list(saves(tmp_path / "epochs", clock, keep_epochs=2)) == [1, *range(4, 41, 4)]
    assert list(saves(tmp_path / "clock", clock, max_overhead=0.001, every_seconds=16)) == [
        1,
        16,
        31,
        40,
    ]


def test_no_save_is_asked_for_while_one_is_being_written(tmp_path, clock, monkeypatch):
    may_commit, commit = threading.Event(), CheckpointDirectory.commit

    def slow_commit(*arguments, **options):
        assert may_commit.wait(60)
        return commit(*arguments, **options)

    def finish_in_step_25(run):
        if run.step >= 25:
            may_commit.set()
            run.checkpoints()

    monkeypatch.setattr(CheckpointDirectory, "commit", slow_commit)
    assert list(saves(tmp_path, clock, finish_in_step_25)) == [1, 25, 35, 40]


def test_a_cancelled_save_is_asked_for_again(tmp_path, clock):
    def cancel_in_step_11(run):
        run.checkpoints()
        if run.step == 11:
            run.cancel_checkpoint()

    assert list(saves(tmp_path, clock, cancel_in_step_11))[:2] == [1, 12]


def test_the_cost_includes_early_writes_and_the_writing_thread(tmp_path, clock, monkeypatch):
    tensor, copy, commit = (
        torch.zeros(WIDTH, WIDTH),
        _overlap._HostCopy._copy,
        CheckpointDirectory.commit,
    )

    def slow_copy(self):
        clock.now += 0.25
        copy(self)

    def busy_commit(*arguments, **options):
        clock.cpu += 0.5
        return commit(*arguments, **options)

    monkeypatch.setattr(_overlap._HostCopy, "_copy", slow_copy)
    monkeypatch.setattr(CheckpointDirectory, "commit", busy_commit)
    with late_copies():
        costs = saves(tmp_path, clock, lambda _: tensor.add_(1), {"t": tensor}, overlap=True)
    assert costs == {1: 1.75, 40: 1.5}


@pytest.mark.parametrize("share", [0, 1, 5, -0.1, math.nan])
def test_a_share_outside_0_to_1_is_refused(tmp_path, share):
    with pytest.raises(traincore.ConfigError, match="max_overhead"):
        traincore.Run(tmp_path, plugins={"checkpoint": {"max_overhead": share}}).__enter__()


def test_ranks_save_at_the_same_steps_by_the_slowest_ones_cost(tmp_path):
    first, second = results(run_ranks(2, by_overhead_on_ranks, tmp_path))
    assert first == second
    assert len(first) >= 2
    assert all(cost >= 0.2 for _, cost in first)
