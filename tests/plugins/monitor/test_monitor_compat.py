"""These fail when torch changes a name that the monitor's `_compat.py` relies on."""

import math

import pytest
import torch
from torch import nn

from traincore_monitor._compat import is_persistent_buffer, pending_loss_scale


def test_the_persistent_buffers_are_those_in_the_state_dict():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    persistent = [name for name, _ in module.named_buffers() if is_persistent_buffer(module, name)]
    assert persistent == list(module.state_dict()) == ["saved"]


@pytest.mark.parametrize("factor", [1, math.inf])
def test_a_fused_optimizer_is_told_the_scale_and_any_overflow(factor):
    weight = nn.Parameter(torch.ones(1))
    optimizer, seen = torch.optim.SGD([weight], fused=True), []
    optimizer.register_step_pre_hook(lambda it, *_: seen.append(pending_loss_scale(it)))
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(weight.sum() * factor).backward()
    scaler.step(optimizer)
    [(scale, overflowed)] = seen
    assert (scale, bool(overflowed)) == (8, factor == math.inf)
    assert pending_loss_scale(optimizer) == (None, 0)
