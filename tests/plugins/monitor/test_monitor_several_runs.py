"""The optimizer hook is global, yet each run logs only its own optimizer."""

import threading

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook

import traincore
from traincore_monitor import Monitor


class Learner:
    """A model whose learning rate and gradient norm both equal `value`."""

    def __init__(self, value, model=None):
        self.value, self.model = value, model or nn.Linear(1, 1, bias=False)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=value)

    def update(self):
        (self.model.weight * self.value).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run(self, folder, entries, every=1):
        state = {name: getattr(self, name) for name in entries}
        plugins = {"monitor": {"every": every, "losses": []}}
        return traincore.Run(folder, state=state, plugins=plugins, strict=True)


def logged(folder):
    records = [record for record in traincore.history(folder) if record.phase == "train"]
    return [(record.values.get("lr"), record.values.get("grad_norm")) for record in records]


ENTRIES = [("model", "optimizer"), ("model",), ()]


@pytest.mark.parametrize("outer_entries", ENTRIES)
@pytest.mark.parametrize("inner_entries", ENTRIES)
@pytest.mark.parametrize("same_model", [False, True])
def test_a_run_inside_anothers_step(tmp_path, outer_entries, inner_entries, same_model):
    outer = Learner(1)
    inner = Learner(2, outer.model if same_model else None)
    hooks = dict(_global_optimizer_pre_hooks)
    with outer.run(tmp_path / "outer", outer_entries) as run:
        for name in run.train("ab"):
            with inner.run(tmp_path / name, inner_entries) as inner_run:
                for _ in inner_run.train(range(3)):
                    inner.update()
            outer.update()
    assert logged(tmp_path / "outer") == [(1, 1)] * 2
    assert logged(tmp_path / "a") == logged(tmp_path / "b") == [(2, 2)] * 3
    assert _global_optimizer_pre_hooks == hooks


def test_an_inner_step_that_logs_nothing_still_does_not_count_for_the_outer_run(tmp_path):
    outer, inner = Learner(1), Learner(2)
    with outer.run(tmp_path / "outer", ()) as run:
        for _ in run.train([0]):
            with inner.run(tmp_path / "inner", (), every=None) as inner_run:
                for _ in inner_run.train([0]):
                    inner.update()
            outer.update()
    assert logged(tmp_path / "outer") == [(1, 1)]


@pytest.mark.parametrize("entries", ENTRIES[:2])
def test_a_probe_that_updates_first_is_not_the_runs_optimizer(tmp_path, entries):
    learner, probe = Learner(1), Learner(2)
    with learner.run(tmp_path, entries) as run:
        for _ in run.train(range(2)):
            probe.update()
            learner.update()
    assert logged(tmp_path) == [(1, 1)] * 2


@pytest.mark.parametrize(
    ("first_entries", "second_entries", "expected"),
    [
        (("optimizer",), ("optimizer",), [(1, 1), (2, 2)]),
        (("model",), ("model",), [(1, 1), (2, 2)]),
        (("model",), (), [(1, 1), (2, 2)]),
        ((), (), [(None, None)] * 2),
    ],
)
def test_two_runs_in_one_loop(tmp_path, first_entries, second_entries, expected):
    first, second = Learner(1), Learner(2)
    with (
        first.run(tmp_path / "first", first_entries) as one,
        second.run(tmp_path / "second", second_entries) as other,
    ):
        for _ in zip(one.train([0]), other.train([0]), strict=True):
            first.update()
            second.update()
    assert logged(tmp_path / "first") + logged(tmp_path / "second") == expected


def test_a_run_on_another_thread_starts_and_ends_while_this_one_is_in_the_hook(tmp_path):
    learner, other = Learner(1), Learner(2)

    def train_other():
        with other.run(tmp_path / "other", ()) as run:
            for _ in run.train([0]):
                other.update()

    def hook(optimizer, *_):
        if optimizer is learner.optimizer:
            (thread := threading.Thread(target=train_other)).start()
            thread.join()

    with register_optimizer_step_pre_hook(hook), learner.run(tmp_path / "main", ()) as run:
        for _ in run.train([0]):
            learner.update()
    assert (logged(tmp_path / "main"), logged(tmp_path / "other")) == ([(1, 1)], [(2, 2)])


def test_one_monitor_serves_runs_in_turn_but_not_two_at_once(tmp_path):
    learner, plugins = Learner(1), [Monitor(every=1, losses=[])]
    for name in "ab":
        with traincore.Run(tmp_path / name, plugins=plugins) as run:
            for _ in run.train([0]):
                inner = traincore.Run(tmp_path / "inner", plugins=plugins)
                with pytest.raises(traincore.ConfigError, match="its own Monitor"), inner:
                    pass
                learner.update()
        assert logged(tmp_path / name) == [(1, 1)]
