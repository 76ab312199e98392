"""Running one script twice: cut short and resumed, and unbroken."""

import gc
import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.recording import rows
from support.training import Parts, plain, train
from traincore import Run


def stopping_at(folder, step, state=None, plugins=()):
    """A run that dies just after the checkpoint of a step, as a kill would leave it."""
    random.seed(0)
    torch.manual_seed(0)
    run = Run(folder, state=state, plugins=[{"checkpoint": {"every_steps": 1}}, *plugins])

    @run.on("step_start")
    def die():
        if run.step - 1 == step:
            raise InterruptedError

    return run


def resumed_and_unbroken(folder, script, step, make_state=dict):
    def attempt(name, step):
        with stopping_at(folder / name, step, state := make_state()) as run:
            script(run, **state)
        return rows(folder / name), state

    with pytest.raises(InterruptedError):
        attempt("resumed", step)
    return attempt("resumed", None), attempt("unbroken", None)


def attempt(folder, script, checkpoints=None):
    """Run `script(run)`, and end it as a kill would after some checkpoints. True if it finished.

    A checkpoint follows every step and every epoch.
    """
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    run, begun = Run(folder, plugins={"checkpoint": {"every_steps": 1}}), []

    def die():
        if len(begun) == checkpoints:
            raise InterruptedError

    run.on("step_start")(die)
    run.on("checkpoint_start")(lambda: die() or begun.append(run.step))
    with suppress(InterruptedError), run:
        script(run)
        return True
    return False


def history_after(folder, script, *cuts):
    """The history of a script that is cut short after each of these numbers of checkpoints."""
    for checkpoints in cuts:
        if attempt(folder, script, checkpoints):
            break
    else:
        attempt(folder, script)
    return rows(folder)


class PlainLoop:
    """Takes the place of a run in a script, to show what the script does without traincore."""

    def __init__(self, script):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        self.logged = []
        script(self)

    def epochs(self, count):
        return range(count)

    def train(self, loader, **_):
        return loader

    def evaluate(self, loader):
        return loader

    def add_state(self, name, thing):
        return thing

    def log(self, values):
        self.logged.append(values)


def numbers_in(batch):
    """A batch as one number that depends on all of its contents and on their order."""
    if isinstance(batch, dict | list | tuple):
        parts = batch.values() if isinstance(batch, dict) else batch
        return sum(numbers_in(part) * (index + 1) for index, part in enumerate(parts))
    flat = torch.as_tensor(batch).double().flatten()
    return (flat * torch.arange(1, len(flat) + 1)).sum().item()


def looping(make, top=lambda loader, epoch: loader, *, break_at=None, accumulate=1):
    """A script of three epochs over `top(loader, epoch)`, whose steps draw as dropout does."""

    def script(run):
        loader = make()
        for epoch in run.epochs(3):
            for index, batch in enumerate(run.train(top(loader, epoch), accumulate=accumulate)):
                if getattr(run, "batch", index) == break_at:
                    break
                noise = torch.rand(()).item() + random.random() + np.random.rand()
                run.log({"batch": numbers_in(batch), "noise": noise})

    return script


def assert_exact_everywhere(folder, script, caplog, *, like_plain_loop=True):
    """Resume from every checkpoint in turn, and from a few after several unbroken passes."""
    unbroken = history_after(folder / "unbroken", script)
    if like_plain_loop:
        trained = [values for *_, phase, values in unbroken if phase == "train"]
        assert trained == [each for each in PlainLoop(script).logged if "batch" in each]
    epoch = len({step for step, epoch, *_ in unbroken if epoch == 0}) + 1  # in checkpoints
    for index, cuts in enumerate([[1] * 100, [2 * epoch], [epoch + 2, epoch - 3 or 1]]):
        resumed = history_after(folder / str(index), script, *cuts)
        assert not warnings_in(caplog), (cuts[:2], warnings_in(caplog))
        assert resumed == unbroken, (cuts[:2], [row for row in unbroken if row not in resumed][:1])


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "traincore"]


def broken_with_frozen_objects(folder, job):
    """For a `Child`: stop after the first epoch, and resume after `gc.freeze()`."""
    train(folder, replace(job, epochs=1))
    parts = Parts(job)
    gc.freeze()
    return train(folder, job, parts=parts), plain(job)
