"""A score counts for a checkpoint unless an optimizer has changed the saved weights since."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from support.checkpoints import kept
from traincore import Run

OPTIONS = {"monitor": "val/x", "keep_last": 1}


def step(optimizer, model):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def keeps_its_best(folder, state, after_evaluation):
    """Whether the best of three epochs still counts, given what follows its evaluation."""
    with Run(folder, state=state, plugins={"checkpoint": OPTIONS}) as run:
        for epoch in run.epochs(3):
            list(run.train("a"))
            [run.log({"x": x}) for x in run.evaluate([[2, 1, 3][epoch]])]
            if epoch == 1:
                after_evaluation(run)
    assert list(kept(folder)) in ([1, 3], [2, 3])
    return 2 in kept(folder)


def wrapped(model, **attributes):
    methods = {"state_dict": model.state_dict, "load_state_dict": model.load_state_dict}
    return SimpleNamespace(**methods, **attributes)


@pytest.mark.parametrize(
    "state_of",
    [
        lambda model: {"model": model},
        lambda model: {"agent": wrapped(model, net=model)},
        lambda model: {"agent": wrapped(model)},
        lambda model: {"table": {"weights": model.state_dict()}},
        lambda model: {"table": {"row": model.weight.data[1]}},
    ],
    ids=["module", "wrapper", "only methods", "dict", "view"],
)
@pytest.mark.parametrize("trains_the_model", [True, False])
def test_an_optimizer_outside_the_state(trains_the_model, state_of, tmp_path):
    model = nn.Linear(2, 2)
    trained = model if trains_the_model else nn.Linear(2, 2)
    optimizer = torch.optim.Adam(trained.parameters(), fused=True)
    counts = keeps_its_best(tmp_path, state_of(model), lambda _: step(optimizer, trained))
    assert counts != trains_the_model


def test_a_probe_on_the_frozen_model_costs_nothing(tmp_path):
    model = nn.Linear(2, 2)
    probe = nn.Sequential(model.requires_grad_(False), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(probe.parameters())
    assert keeps_its_best(tmp_path, {"model": model}, lambda _: step(optimizer, probe))


def test_another_runs_optimizer_costs_nothing(tmp_path):
    def train_a_probe(_):
        optimizer = torch.optim.SGD((probe := nn.Linear(2, 1)).parameters())
        state = {"model": probe, "optimizer": optimizer}
        with Run(tmp_path / "probe", state=state, plugins=["checkpoint"]) as inner:
            [step(optimizer, probe) for _ in inner.train("ab")]

    assert keeps_its_best(tmp_path / "run", {"model": nn.Linear(2, 2)}, train_a_probe)


def test_a_probe_that_joins_the_state_counts_from_then_on(tmp_path):
    def train_then_add(run):
        optimizer = torch.optim.SGD((probe := nn.Linear(2, 1)).parameters())
        step(optimizer, probe)
        step(optimizer, run.add_state("probe", probe))

    assert not keeps_its_best(tmp_path, {"model": nn.Linear(2, 2)}, train_then_add)


@pytest.mark.parametrize("trains_the_model", [True, False])
def test_accelerates_optimizer(trains_the_model, tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model, probe = nn.Linear(2, 2), nn.Linear(2, 2)
    own, other = (accelerator.prepare(torch.optim.SGD(m.parameters())) for m in (model, probe))
    arguments = (own, model) if trains_the_model else (other, probe)
    counts = keeps_its_best(tmp_path, {"model": model, "o": own}, lambda _: step(*arguments))
    assert counts != trains_the_model


def test_a_scored_step_outlives_an_epochs_end_that_changed_the_weights(tmp_path):
    optimizer = torch.optim.SGD((model := nn.Linear(2, 2)).parameters())
    with Run(tmp_path, state={"model": model}, plugins={"checkpoint": OPTIONS}) as run:
        for _ in run.epochs(1):
            for _ in run.train("a"):
                [run.log({"x": x}) for x in run.evaluate([1])]
            step(optimizer, model)
    assert [(each.path.name, each.rank) for each in run.checkpoints()] == [
        ("step-00000001", 1),
        ("step-00000001-epoch-0000", None),
    ]
