"""Running one script twice: cut short and resumed, and unbroken."""

import random

import pytest
import torch

from support.recording import rows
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
