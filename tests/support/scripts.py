"""Small training scripts, run in this process: unbroken, or crashed at a step and resumed.

An exception never saves, so a crash leaves the checkpoints that a kill would.
"""

import logging
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import traincore
from support.recording import rows

INPUTS = torch.linspace(-1, 1, 72).reshape(24, 3).sin()


class CrashError(BaseException):
    pass


class Noisy(Dataset):
    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        return INPUTS[index] + 0.1 * torch.randn(3)


class Parts:
    """A model with dropout, its optimizer, and a shuffled loader of six batches."""

    def __init__(self):
        self.model = nn.Sequential(nn.Linear(3, 6), nn.Dropout(0.2), nn.Tanh(), nn.Linear(6, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.loader = DataLoader(Noisy(), batch_size=4, shuffle=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def loss(self, inputs):
        return (self.model(inputs) - inputs.sum(1, keepdim=True)).square().mean()

    def update(self, run, inputs):
        loss = self.loss(inputs)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        run.log({"loss": loss})

    def evaluate(self, run, name="val"):
        for inputs in run.evaluate(DataLoader(INPUTS, 12), name):
            run.log({"loss": self.loss(inputs)})


@dataclass
class Result:
    weights: list
    history: list
    warnings: list
    outcome: object

    def same_as(self, other):
        return (self.weights, self.history) == (other.weights, other.history)


@contextmanager
def warnings_given():
    given, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: given.append(record.getMessage())
    logging.getLogger("traincore").addHandler(handler)
    try:
        yield given
    finally:
        logging.getLogger("traincore").removeHandler(handler)


def start(folder, script, crash_at=None, every=4, plugins=(), **options):
    """Run `script(run, parts)` once. It crashes as step `crash_at` begins."""
    traincore.seed(0)
    parts = Parts()
    plugins = [{"checkpoint": {"every_steps": every, "background": False}}, *plugins]
    run = traincore.Run(folder, state=parts.state, plugins=plugins, **options)

    @run.on("step_start")
    def crash():
        if run.step == crash_at:
            raise CrashError

    with warnings_given() as given, suppress(CrashError), run:
        script(run, parts)
    weights = [each.tolist() for each in parts.model.parameters()]
    return Result(weights, rows(folder), given, run.outcome)


def resumed_and_unbroken(folder, script, *crashes, **options):
    """The first result has the warnings of all its attempts."""
    crashed = [start(folder / "resumed", script, step, **options) for step in crashes]
    assert [each.outcome for each in crashed] == ["failed"] * len(crashes)
    resumed = start(folder / "resumed", script, **options)
    resumed.warnings[:0] = [warning for each in crashed for warning in each.warnings]
    return resumed, start(folder / "unbroken", script, **options)


def assert_exact(folder, script, *crashes, **options):
    resumed, unbroken = resumed_and_unbroken(folder, script, *crashes, **options)
    assert resumed.warnings == unbroken.warnings == []
    assert resumed.history == unbroken.history
    assert resumed.weights == unbroken.weights
    return resumed


def owned_steps_on_a_rank(rank, folder, steps):
    traincore.seed(rank)
    parts = Parts()
    with traincore.Run(folder, state=parts.state, plugins=["checkpoint"]) as run:
        batches = run.add_loader("data", parts.loader, cycle=True)
        while run.step < steps:
            with run.train_step():
                scale = 1 / (1 + run.metrics.get("train/loss", 0))  # this rank's own
                parts.update(run, next(batches) * scale)
        parts.evaluate(run)
    return [each.tolist() for each in parts.model.parameters()]


def hidden_state_on_a_rank(rank, folder, culprit, crash_at):
    traincore.seed(rank)
    parts, seen = Parts(), 0
    plugins = {"checkpoint": {"every_steps": 4}}
    with traincore.Run(folder, state=parts.state, plugins=plugins) as run:
        for index in run.steps(10):
            if run.step == crash_at:
                run.checkpoints()
                with run.evaluation():  # the ranks meet here, so rank 0 has every fingerprint
                    pass
                raise CrashError
            seen += 1
            parts.update(run, INPUTS[index : index + 4] * (seen if rank == culprit else 1) / 10)
    return run.outcome.resume_check


def log_nothing_until_killed(folder, step):
    with traincore.Run(folder, plugins={"checkpoint": {"every_steps": 4}}) as run:
        for _ in run.steps(100):
            if run.step == step:
                threading.Event().wait()
