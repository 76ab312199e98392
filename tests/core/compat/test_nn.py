"""These fail when torch changes a private name that `_compat/nn.py` relies on."""

import torch
from torch import nn

from traincore._compat.nn import is_loss_module, uncompiled


def test_a_compiled_module_gives_back_the_one_that_it_wraps():
    model = nn.Sequential(nn.Linear(2, 1))
    assert uncompiled(torch.compile(model, backend="eager")) is model
    assert uncompiled(model) is None


def test_torchs_criteria_are_told_from_other_modules():
    assert all(map(is_loss_module, (nn.MSELoss(), nn.CrossEntropyLoss(), nn.CTCLoss())))
    assert not is_loss_module(nn.Linear(2, 1))
