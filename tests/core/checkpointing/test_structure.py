"""A model that changes its form during the run is named at the first save after that."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from support.scripts import start
from traincore import Run, StateError


def changing(change):
    def script(run, parts):
        for epoch in run.epochs(3):
            for batch in run.train(parts.loader):
                parts.update(run, batch)
            if epoch == 0:
                change(parts.model)

    return script


@pytest.mark.parametrize(
    ("change", "key"),
    [
        (lambda model: nn.utils.parametrizations.weight_norm(model[0]), "0.parametrizations"),
        (lambda model: model.append(nn.PReLU()), "4.weight"),
        (lambda model: setattr(model[3], "bias", nn.Parameter(torch.zeros(1, 1))), "3.bias"),
    ],
)
def test_it_is_named_once_before_the_resume_fails(change, key, tmp_path):
    [warning] = [each for each in start(tmp_path, changing(change)).warnings if "will fail" in each]
    assert key in warning
    with pytest.raises(StateError, match=key):
        start(tmp_path, changing(change))


def test_lazy_parameters_and_pruning_are_no_change(tmp_path, caplog):
    model = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(1))
    with Run(tmp_path, state={"model": model}, plugins=["checkpoint"]) as run:
        for _ in run.steps(1):
            model(torch.ones(2))
            prune.l1_unstructured(model[0], "weight", 0.5)
    assert (run.outcome.checkpoint.step, caplog.text) == (1, "")
