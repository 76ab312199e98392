"""Stalls, and numbers that are not finite."""

import math
import threading

import pytest
import torch
from torch import nn

import traincore
from support.devices import no_syncs, on_each_device
from support.processes import wait_until
from support.recording import Sink
from traincore._values.means import PhaseMetrics
from traincore_monitor import _non_finite, _watchdog


def alerts_in(sink):
    return [event.text for event in sink.events if isinstance(event, traincore.Alert)]


def fit(folder, spoil, *, steps=12, saving=None, model=None, monitor_first=False, **options):
    """`spoil(step, model, loss)` runs before the update, and may return the loss to log."""
    model = model or nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer, sink = torch.optim.SGD(model.parameters(), lr=0.1), Sink()
    plugins = [{"checkpoint": saving or {"every_steps": 2, "keep_last": 1}}, {"monitor": options}]
    plugins = [*plugins[:: -1 if monitor_first else 1], sink]
    with traincore.Run(folder, state={"model": model}, plugins=plugins, strict=True) as run:
        for _ in run.train(range(steps)):
            loss = model(torch.randn(4, 2)).square().mean()
            loss.backward()
            run.log({"loss": spoil(run.step, model, loss) or loss})
            optimizer.step()
            optimizer.zero_grad()
    return run, [checkpoint.step for checkpoint in run.checkpoints()], alerts_in(sink)


def nan_gradient_at_6(step, model, loss):
    if step == 6:
        model[0].bias.grad[0] = math.nan


def bad_loss_at(*steps, value=math.inf):
    return lambda step, model, loss: loss * value if step in steps else None


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(_non_finite, "uses_accelerator", lambda state: True)


@pytest.mark.parametrize("monitor_first", [False, True])
def test_poisoned_weights_never_push_out_a_good_checkpoint(tmp_path, monitor_first):
    run, saved, alerts = fit(tmp_path, nan_gradient_at_6, monitor_first=monitor_first)
    assert (run.outcome, run.step, saved) == ("completed", 12, [4])
    assert alerts == [
        "model.0.bias is not finite at step 6. No checkpoint is saved while that lasts.",
        "loss became nan at step 7. Training goes on.",
    ]
    run, saved, alerts = fit(tmp_path, lambda *_: None)
    assert (run.resumed, saved, alerts) == (True, [12], [])


def test_stop_on_weights_whose_step_had_a_good_loss(tmp_path):
    run, saved, alerts = fit(tmp_path, nan_gradient_at_6, non_finite="stop")
    assert (run.outcome, run.step, saved) == ("stopped", 6, [4])
    assert alerts == [f"{run.outcome.reason}. The run stops, and saves nothing more."]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_stop_at_the_step_with_the_bad_loss(tmp_path, value):
    run, saved, alerts = fit(tmp_path, bad_loss_at(5, value=value), non_finite="stop")
    assert (run.outcome, run.step, saved, len(alerts)) == ("stopped", 5, [4], 1)
    assert run.outcome.reason == f"loss became {value} at step 5"


def test_saving_goes_on_once_the_loss_recovers(tmp_path):
    saving = {"every_steps": 2, "keep_last": 9}
    _, saved, alerts = fit(tmp_path, bad_loss_at(3, 4, 5, 9), saving=saving)
    assert saved == [2, 6, 8, 10, 12]
    assert [alert for alert in alerts if "goes on" in alert] == [
        f"loss became inf at step {step}. Training goes on." for step in (3, 9)
    ]


def test_ignore_saves_whatever_there_is(tmp_path):
    # The store itself also keeps step 4, as the newest checkpoint with finite parameters.
    assert fit(tmp_path, nan_gradient_at_6, non_finite="ignore")[1:] == ([4, 12], [])


def test_buffers_count_but_not_a_mask_nor_a_sum_that_overflows(tmp_path):
    def spoil(step, model, loss):
        model.large.fill_(60_000)
        if step == 6:
            model[1].running_var[0] = math.inf

    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("mask", torch.full((2,), -math.inf))
    model.register_buffer("large", torch.zeros(4, dtype=torch.float16))
    _, saved, [alert] = fit(tmp_path, spoil, model=model)
    assert (saved, alert.split()[0]) == ([4], "model.1.running_var")


def test_a_mask_that_is_cached_later_or_comes_with_a_later_entry_stops_no_save(tmp_path):
    mask, model, later = torch.full((2,), -math.inf), nn.Sequential(nn.Module()), nn.Module()
    later.register_buffer("mask", mask)
    plugins = {"checkpoint": {}, "monitor": {"losses": []}}
    with traincore.Run(tmp_path, state={"model": model}, plugins=plugins) as run:
        for _ in run.train([0]):
            model[0].register_buffer("cache", mask, persistent=False)
        run.add_state("later", later)
        list(run.train([0]))
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [1, 2]


def test_on_an_accelerator_no_step_waits_for_a_recent_loss(tmp_path, accelerator, monkeypatch):
    ages, steps_that_read, read = [], set(), PhaseMetrics.__getitem__

    def note(metrics, name):
        if run.phase == "train":
            ages.append(run.step - read(metrics, name))
            steps_that_read.add(run.step)
        return read(metrics, name)

    monkeypatch.setattr(PhaseMetrics, "__getitem__", note)
    with traincore.Run(tmp_path, plugins={"monitor": {"every": 1}}) as run:
        for _ in run.train(range(40)):
            run.log({"loss": run.step})
    assert (min(ages), steps_that_read) == (8, {16, 24, 32, 40})


@pytest.mark.parametrize(
    ("steps", "every_steps", "ends_at", "saved"),
    [(40, 2, 6, [4]), (40, None, 16, []), (7, None, 7, [])],
)
def test_a_late_reading_still_comes_before_any_save(
    tmp_path, accelerator, steps, every_steps, ends_at, saved
):
    saving = {"every_steps": every_steps, "keep_last": 1}
    run, found, _ = fit(tmp_path, bad_loss_at(5), steps=steps, saving=saving, non_finite="stop")
    assert (run.step, found, run.outcome.reason) == (ends_at, saved, "loss became inf at step 5")


@on_each_device
def test_it_never_drains_the_device(tmp_path, device):
    model, x = nn.Linear(2, 2).to(device), torch.ones(2, device=device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(device)
    plugins = {"monitor": {"every": 1, "histograms_every": 1}}
    with traincore.Run(tmp_path, state={"model": model}, plugins=plugins) as run:
        next(steps := run.train(range(40)))
        with no_syncs(device):
            for _ in range(39):
                loss = model(x).sum()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                run.log({"loss": loss})
                next(steps)
        list(steps)
    assert run.metrics["train/grad_norm"] == pytest.approx(math.sqrt(6))


def test_a_loss_that_is_never_logged_is_named_once(tmp_path, caplog):
    fit(tmp_path, lambda *_: None, losses=["loss", "d_loss"])
    [warning] = caplog.messages
    assert "watches 'd_loss', which no step has logged" in warning


def test_each_stall_gets_one_alert_that_says_where_the_script_is(tmp_path, monkeypatch):
    now, looks, sink = [0], [], Sink()

    def clock():
        if threading.current_thread().name == "traincore-monitor":
            looks.append(now[0])
        return now[0]

    def hang(seconds):
        now[0] += seconds
        wait_until(lambda: looks.count(now[0]) >= 3)

    monkeypatch.setattr(_watchdog, "monotonic", clock)
    plugins = [{"monitor": {"stall_seconds": 0.02}}, sink]
    with traincore.Run(tmp_path, plugins=plugins) as run:
        for _ in run.train(range(4)):
            hang(1 if run.step % 2 else 0.015)
        for _ in run.evaluate(range(3)):  # longer than the limit in all, but it moves
            hang(0.015)
    alerts = [event for event in sink.events if isinstance(event, traincore.Alert)]
    assert [alert.step for alert in alerts] == [1, 3]
    assert alerts[0].text.startswith("No step has finished for 0.02 s. The script is at:\n")
    assert f"{__file__}:" in alerts[0].text
