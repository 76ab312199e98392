"""These fail when torch changes the private marks that traincore reads."""

import pytest
import torch

from traincore._compat.training_marks import (
    call_before_accumulation,
    has_had_scheduler,
    update_count,
    updates_since_overflow,
)


@pytest.mark.parametrize(
    ("kind", "options"), [("SGD", {}), ("Adam", {"foreach": True}), ("Adam", {"fused": True})]
)
def test_each_update_raises_the_count_alike(kind, options):
    parameter, counts = torch.ones(2, requires_grad=True), []
    optimizer = getattr(torch.optim, kind)([parameter], **options)
    for _ in range(3):
        parameter.sum().backward()
        optimizer.step()
        counts.append(update_count(parameter, optimizer.state.get(parameter)))
    assert counts[2] - counts[1] == counts[1] - counts[0] > 0


def test_an_overflow_ends_a_scalers_series_of_updates():
    parameter, counts = torch.ones((), requires_grad=True), []
    optimizer, scaler = torch.optim.SGD([parameter]), torch.amp.GradScaler("cpu")
    for factor in (1.0, 1.0, torch.inf):
        scaler.scale(parameter * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        counts.append(updates_since_overflow(scaler))
    assert counts == [1, 2, 0]


def test_the_function_sees_the_gradient_before_it_grows_and_can_be_removed():
    parameter, seen = torch.ones((), requires_grad=True), []
    for _ in range(2):
        remove = call_before_accumulation(parameter, lambda: seen.append(str(parameter.grad)))
        (2 * parameter).backward()
        remove()
        (2 * parameter).backward()
    assert seen == ["None", "tensor(4.)"]


def test_the_users_own_hooks_stay():
    parameter = torch.ones((), requires_grad=True)
    remove = call_before_accumulation(parameter, lambda: None)
    parameter.register_hook(lambda gradient: 3 * gradient)
    remove()
    (1 * parameter).backward()
    assert parameter.grad == 3


def test_a_scheduler_marks_its_optimizer():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    assert not has_had_scheduler(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert has_had_scheduler(optimizer)
