"""An optimizer or a scheduler that was left out of the state is named in the first attempt."""

import gc
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import _global_optimizer_post_hooks

from traincore import Run, attributes


def train(folder, state, optimizer, after_step=None, after_epoch=None, *, every_steps=5, epochs=2):
    """`optimizer` may be a function of the run, which is called in each step."""
    model = state["model"]
    with Run(folder, state=state, plugins={"checkpoint": {"every_steps": every_steps}}) as run:
        for _ in run.epochs(epochs):
            for _ in run.train(range(6)):
                model.zero_grad()
                model(torch.ones(2)).sum().backward()
                (optimizer(run) if callable(optimizer) else optimizer).step()
                if after_step:
                    after_step(run)
            if after_epoch:
                after_epoch(run)


@pytest.fixture
def job():
    model = nn.Linear(2, 1)
    optimizer = Adam(model.parameters(), 0.1)
    return SimpleNamespace(
        model=model, optimizer=optimizer, state={"model": model, "optimizer": optimizer}
    )


class Noam:
    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.count**-0.5


class CountingWithState(Noam):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class LikeTimms:
    def __init__(self, optimizer):
        self.optimizer, self.decay = optimizer, 0.9

    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = self.decay**epoch

    def state_dict(self):
        return {"decay": self.decay}

    def load_state_dict(self, state):
        self.decay = state["decay"]


class FromTheStep:
    def __init__(self, optimizer):
        self.optimizer, self.latest = optimizer, 0

    def set(self, step):
        self.latest = step
        self.optimizer.param_groups[0]["lr"] = 1 / step


class Wrapper:
    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


@pytest.mark.parametrize(("every_steps", "epochs"), [(5, 1), (None, 1), (None, 2)])
def test_an_optimizer_that_is_left_out_is_named_once(every_steps, epochs, job, tmp_path, caplog):
    train(tmp_path, {"model": job.model}, job.optimizer, every_steps=every_steps, epochs=epochs)
    [message] = caplog.messages
    assert "an optimizer (Adam) trains the saved weights" in message
    assert '"optimizer": optimizer' in message
    assert not _global_optimizer_post_hooks


@pytest.mark.parametrize("holder", ["a scheduler", "the model", "nothing"])
def test_an_optimizer_beside_the_saved_one_is_named(holder, job, tmp_path, caplog):
    other = SGD([job.model.bias], 0.1, momentum=0.9)
    if holder == "a scheduler":
        job.state["scheduler"] = schedulers.StepLR(other, 1)
    elif holder == "the model":
        job.model.optimizer = other
    train(tmp_path, job.state, job.optimizer, lambda run: run.step % 2 and other.step())
    [message] = caplog.messages
    assert "(SGD)" in message


def test_plain_sgd_is_named_only_if_a_scheduler_moves_its_rate(job, tmp_path, caplog):
    optimizer = SGD(job.model.parameters(), 0.1)
    train(tmp_path / "constant", {"model": job.model}, optimizer)
    train(
        tmp_path / "formula",
        {"model": job.model},
        optimizer,
        lambda run: FromTheStep(optimizer).set(run.step),
    )
    assert caplog.messages == []
    scheduler = schedulers.StepLR(optimizer, 2)
    state = {"model": job.model, "scheduler": scheduler}
    train(tmp_path / "decayed", state, optimizer, lambda _: scheduler.step())
    assert "(SGD)" in caplog.text


def test_other_optimizers_are_no_alarm(job, tmp_path, caplog):
    probe = nn.Linear(1, 1)
    probes = Adam(probe.parameters())

    def others(_):
        probe(torch.ones(1)).backward()
        probes.step()
        fresh = Adam(job.model.parameters())
        fresh.step()
        fresh.step()
        job.kept_alive = fresh

    train(tmp_path, job.state, job.optimizer, others)
    assert caplog.messages == []


def test_an_optimizer_for_each_epoch_is_no_alarm_at_the_epochs_ends(job, tmp_path, caplog):
    made = {}

    def of_epoch(run):
        return made.setdefault(run.epoch, Adam(job.model.parameters()))

    train(tmp_path, {"model": job.model}, of_epoch, every_steps=None, epochs=3)
    assert caplog.messages == []


def test_runs_on_two_threads_do_not_hear_of_each_other(tmp_path, caplog):
    barrier = threading.Barrier(2, timeout=60)

    def one(name):
        model = nn.Linear(2, 1)
        state = {"model": model, "optimizer": Adam(model.parameters())}
        train(tmp_path / name, state, state["optimizer"], lambda _: barrier.wait())

    threads = [threading.Thread(target=one, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert caplog.messages == []
    assert not barrier.broken
    assert not _global_optimizer_post_hooks


def transformers_schedule(optimizer):
    optimization = pytest.importorskip("transformers.optimization")
    return optimization.get_linear_schedule_with_warmup(optimizer, 2, 20)


SCHEDULERS = {
    "StepLR": (lambda o: schedulers.StepLR(o, 100), lambda s, _: s.step()),
    "ReduceLROnPlateau": (schedulers.ReduceLROnPlateau, lambda s, _: s.step(1.0)),
    "CountingWithState": (CountingWithState, lambda s, _: s.step()),
    "LikeTimms": (LikeTimms, lambda s, run: s.step(run.step)),
    "LambdaLR": (transformers_schedule, lambda s, _: s.step()),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("when", ["after_step", "after_epoch"])
def test_a_scheduler_that_is_left_out_is_named_once(kind, when, job, tmp_path, caplog):
    make, step = SCHEDULERS[kind]
    scheduler = make(job.optimizer)
    train(tmp_path, job.state, job.optimizer, epochs=1, **{when: lambda run: step(scheduler, run)})
    [message] = caplog.messages
    assert f"a {kind} sets the learning rate of Adam" in message


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("place", ["entry", "wrapper", "dict"])
def test_a_scheduler_that_is_saved_is_no_alarm(kind, place, job, tmp_path, caplog):
    make, step = SCHEDULERS[kind]
    scheduler, copies = make(job.optimizer), {}
    state = {
        "entry": job.state | {"scheduler": scheduler},
        "wrapper": {"model": job.model, "all": Wrapper(o=job.optimizer, s=scheduler)},
        "dict": {"model": job.model, "copies": copies},
    }[place]

    def after_step(run):
        step(scheduler, run)
        copies.update(scheduler=scheduler.state_dict(), optimizer=job.optimizer.state_dict())

    train(tmp_path, state, job.optimizer, after_step)
    assert caplog.messages == []


def test_a_scheduler_whose_attributes_are_saved_is_no_alarm(job, tmp_path, caplog):
    scheduler = Noam(job.optimizer)
    state = job.state | {"scheduler": attributes(scheduler)}
    train(tmp_path, state, job.optimizer, lambda _: scheduler.step())
    assert caplog.messages == []


def test_a_second_scheduler_and_one_that_is_made_late_are_named(job, tmp_path, caplog):
    saved, left_out = schedulers.ExponentialLR(job.optimizer, 0.9), Noam(job.optimizer)
    train(tmp_path / "a", job.state | {"s": saved}, job.optimizer, lambda _: left_out.step())
    assert "a Noam" in caplog.text
    optimizer, made = Adam(job.model.parameters()), []

    def from_step_three(run):
        if run.step >= 3:
            made.append(made[0] if made else schedulers.ExponentialLR(optimizer, 0.9))
            made[0].step()

    train(tmp_path / "b", job.state | {"optimizer": optimizer}, optimizer, from_step_three)
    assert "ExponentialLR" in caplog.text


def test_rates_that_need_no_saved_count_are_no_alarm(job, tmp_path, caplog):
    helper, constant = FromTheStep(job.optimizer), schedulers.LambdaLR(job.optimizer, lambda _: 1)
    train(tmp_path / "constant", job.state, job.optimizer, lambda _: constant.step())
    train(tmp_path / "helper", job.state, job.optimizer, lambda run: helper.set(run.step))

    def decay(_):
        job.optimizer.param_groups[0]["lr"] *= 0.1

    train(tmp_path / "by hand", job.state, job.optimizer, after_epoch=decay)
    assert caplog.messages == []


@pytest.mark.parametrize("case", ["left out", "wrapped", "by hand"])
def test_a_frozen_heap_hides_no_scheduler_of_torchs_and_raises_no_alarm(
    case, job, tmp_path, caplog
):
    scheduler = Noam(job.optimizer) if case == "by hand" else schedulers.StepLR(job.optimizer, 1)
    state = job.state | ({"wrapper": Wrapper(s=scheduler)} if case == "wrapped" else {})
    gc.freeze()
    train(tmp_path, state, job.optimizer, lambda _: scheduler.step())
    assert len(caplog.messages) == (case == "left out")
