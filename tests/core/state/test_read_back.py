"""After a restore the state is read back: what was lost is named, and nothing else is."""

import itertools
import os
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import traincore


class Holder:
    """Has its state changed by training, and passes what it loads through a function."""

    def __init__(self, on_load=lambda state: state, extras=dict, **state):
        self.state, self._on_load, self._extras = state, on_load, extras

    def state_dict(self):
        return self.state | self._extras()

    def load_state_dict(self, state):
        self.state = self._on_load({key: state[key] for key in self.state})


@pytest.fixture
def resume(start, caplog):
    """Kills and resumes a run whose state `make(is_resumed)` gives. Returns the warnings."""

    def resume(make, added=dict):
        def script(job):
            with job.run(**make(job.is_resumed)) as run:
                for name, thing in added().items():
                    run.add_state(name, thing)
                list(run.train(range(4)))

        start(script, 2)
        start(script)
        return caplog.messages

    return resume


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda state: state | {"count": 0}, "['count'] has another value"),
        (lambda state: {"big": state["big"]}, "['count'] is missing"),
        (lambda state: state | {"big": state["big"].half()}, "['big'] has another dtype"),
        (lambda state: state | {"big": state["big"].T}, "['big'] has another value"),
        (lambda state: state | {"big": state["big"].tril(490)}, "['big'] has another value"),
        (lambda state: state | {"waves": state["waves"].real}, "['waves'] has another value"),
        (lambda state: state | {"items": state["items"][::-1]}, "['items'][0] has another value"),
    ],
)
def test_what_a_load_loses_is_named(spoil, said, resume):
    def make(_):
        tensors = {"big": torch.randn(500, 500), "waves": torch.full((2,), 1j)}
        return {"h": Holder(spoil, count=3, items=[np.ones(2), "a"], **tensors)}

    [warning] = resume(make)
    assert warning.startswith("traincore: this resume may not be exact:")
    assert f"state['h']{said}" in warning
    assert "load_state_dict" in warning


def test_what_was_lost_is_named_as_the_run_is_entered(start, caplog):
    def script(job):
        with job.run(h=Holder(lambda _: {"time_step": 0}, time_step=7)) as run:
            said_at_entry = caplog.text
            list(run.train("ab"))
        return said_at_entry

    start(script, 1)
    assert "state['h']['time_step']" in start(script)


def test_all_entries_are_named_in_one_warning(resume):
    class Forgetful(nn.Linear):
        def get_extra_state(self):
            return {"seen": self.seen}

        def set_extra_state(self, state):
            pass

    def make(is_resumed):
        model = Forgetful(1, 1)
        model.seen = 0 if is_resumed else 5
        return {"model": model}

    [warning] = resume(make, lambda: {"late": Holder(lambda _: {"n": 0}, n=1)})
    assert "state['model']['_extra_state']['seen']" in warning
    assert "state['late']['n']" in warning


def test_weights_that_are_tied_only_now_are_named(resume):
    def make(is_resumed):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        if is_resumed:
            model[1].weight = model[0].weight
        return {"model": model}

    [warning] = resume(make)
    assert "state['model']['0.weight']" in warning


def test_odd_values_are_no_alarm(resume):
    def make(_):
        nan = float("nan")
        odd = Holder(
            numbers=[
                nan,
                1j,
                np.float32(nan),
                np.array([nan]),
                {1, 2},
                types.SimpleNamespace(x=nan),
            ],
            tensors=[torch.tensor([nan, 1]), torch.full((200, 200), nan), torch.empty(0, 2)],
            sparse=[torch.eye(3).to_sparse(), torch.sparse_coo_tensor([[0, 0]], [1, nan], (2,))],
        )
        return {
            "odd": odd,
            "pair": Holder(lambda state: {"pair": list(state["pair"])}, pair=(1, 2)),
        }

    assert not resume(make)


def test_clocks_and_what_is_not_repeatable_are_no_alarm(resume):
    calls = itertools.count()

    def make(is_resumed):
        def extras():
            return {
                "exact": time.time(),
                "coarse": int(time.time()) - (0 if is_resumed else 100),
                "saved_at": "today" if is_resumed else "yesterday",
                "pid": os.getpid() + is_resumed,
                "calls": [None] * next(calls),
            }

        return {"h": Holder(extras=extras, n=1)}

    assert not resume(make)


def test_a_scaler_a_loader_and_a_model_in_another_dtype_are_no_alarm(resume):
    def make(is_resumed):
        model = nn.BatchNorm1d(2).to(torch.bfloat16 if is_resumed else torch.float32)
        nn.init.normal_(model.weight)
        loader = StatefulDataLoader(range(9), shuffle=True)
        if not is_resumed:
            next(iter(loader))
        return {
            "model": model,
            "average": Holder(
                lambda s: {"w": s["w"].to(model.weight)}, w=model.weight.detach() / 3
            ),
            "scaler": torch.amp.GradScaler("cpu", enabled=not is_resumed),
            "loader": loader,
        }

    assert not [each for each in resume(make) if "after the restore" in each]


def test_plugins_are_not_read_back(tmp_path, caplog):
    class Plugin(Holder):
        @traincore.hookimpl
        def on_epoch_start(self):
            pass

    for epochs in (1, 2):
        plugin = Plugin(lambda _: {"option": 0}, option=1)
        with traincore.Run(tmp_path, plugins=["checkpoint", plugin]) as run:
            [list(run.train("a")) for _ in run.epochs(epochs)]
    assert not caplog.messages
