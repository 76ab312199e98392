"""Runs a script unbroken, and again with kills at many places, and compares the results."""

import contextlib
import itertools

import pytest
import torch

import traincore

# A number dies after that step's checkpoint. "end N" dies as epoch N ends, so that the resumed pass
# has no batch left. An epoch has three steps, so 3, 6 and 9 resume from an epoch's end.
KILLS = [[1, 3, 4, "end 1", 6, 8], [5]]


class Script:
    """What a test's script is given: a run that dies on cue, and a small training loop."""

    def __init__(self, folder, kill=None):
        self.folder, self.is_resumed, self._kill = folder, folder.exists(), kill
        torch.manual_seed(0)

    def run(self, **state):
        run = traincore.Run(self.folder, state=state, plugins={"checkpoint": {"every_steps": 1}})

        @run.on("step_start")
        def die_in_a_step():
            if run.step - 1 == self._kill:
                raise InterruptedError

        @run.on("epoch_end")
        def die_at_an_epochs_end():
            if f"end {run.epoch}" == self._kill:
                raise InterruptedError

        return run

    def train(self, run, model, optimizer, *, top=None, step=None, end=None, dtype=None, epochs=4):
        for epoch in run.epochs(epochs):
            if top:
                top(epoch)
            for _ in run.train(range(3)):
                loss = (model(torch.randn(6, 4, dtype=dtype)) - 1).square().mean()
                trained = [p for group in optimizer.param_groups for p in group["params"]]
                loss.backward(inputs=[p for p in trained if p.requires_grad])
                optimizer.step()
                optimizer.zero_grad()
                run.log({"loss": loss})
                if step:
                    step(run.step)
            if end:
                end(epoch)

    def fit(self, model, optimizer, *, state=(), **options):
        with self.run(model=model, optimizer=optimizer, **dict(state)) as run:
            self.train(run, model, optimizer, **options)


@pytest.fixture
def start(tmp_path):
    """Starts a script once, always in the same folder. A killed one returns None."""

    def start(script, kill=None, folder="run"):
        with contextlib.suppress(InterruptedError):
            return script(Script(tmp_path / folder, kill))

    return start


@pytest.fixture
def assert_exact(start, tmp_path, caplog):
    """The script's result and history must not depend on the kills, and nothing may be warned."""
    numbers = itertools.count()

    def outcome(script, kills):
        folder = f"run-{next(numbers)}"
        for kill in kills:
            start(script, kill, folder)
            assert traincore.read_run(tmp_path / folder).status == "failed"
        result = start(script, None, folder)
        records = traincore.history(tmp_path / folder)
        return result, [(each.step, each.phase, dict(each.values)) for each in records]

    def assert_exact(script, kills=KILLS):
        unbroken = outcome(script, [])
        for each in kills:
            assert outcome(script, each) == unbroken, f"killed at {each}"
            assert not caplog.messages, f"killed at {each}"

    return assert_exact
