"""What the monitor logs, against values that the loops work out for themselves."""

import math
import threading
from dataclasses import replace
from itertools import islice

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import traincore
from support import training
from support.recording import Sink
from traincore_monitor import _step_timer


def start(folder, state=None, *others, **options):
    plugins = [{"monitor": {"every": 1, "losses": [], **options}}, *others]
    return traincore.Run(folder, state=state, plugins=plugins, strict=True)


def logged(folder, name, phase="train"):
    records = traincore.history(folder)
    return {r.step: r.values[name] for r in records if r.phase == phase and name in r.values}


def curve(folder, name):
    return list(logged(folder, name).values())


def norm_of(gradients):
    return math.sqrt(sum(g.to_dense().double().square().sum().item() for g in gradients))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def loss_of(model):
    return (model(torch.randn(5, 3, device=next(model.parameters()).device)) - 1).square().mean()


def update(model, optimizer):
    loss_of(model).backward()
    expected = norm_of(p.grad for p in model.parameters())
    optimizer.step()
    optimizer.zero_grad()
    return expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaling", ["off", "on", "unscaled by hand"])
def test_the_gradient_norm(tmp_path, model, device, accumulate, fused, scaling):
    optimizer = torch.optim.Adam(model.to(device).parameters(), fused=fused)
    scaler = torch.amp.GradScaler(device, growth_interval=2, enabled=scaling != "off")
    expected, losses = [], []
    with start(tmp_path, {"model": model, "optimizer": optimizer}) as run:
        for _ in run.train(range(7), accumulate=accumulate):
            losses.append(loss_of(model) / run.group_size)
            scaler.scale(losses[-1]).backward(retain_graph=True)
            if run.should_step:
                expected.append(norm_of(torch.autograd.grad(sum(losses), model.parameters())))
                losses.clear()
                if scaling == "unscaled by hand":
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert curve(tmp_path, "grad_norm") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_an_update_that_the_scaler_skips_stays_out_of_the_mean(tmp_path, model, fused):
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    with start(tmp_path) as run:
        for factor in run.train([1, 1e38, 1]):
            scaler.scale(loss_of(model) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    norms = logged(tmp_path, "grad_norm")
    assert run.metrics["epoch/grad_norm"] == pytest.approx((norms[1] + norms[3]) / 2)


@pytest.mark.parametrize("by_name", [False, True])
def test_with_a_closure_it_is_the_first_gradient(tmp_path, model, by_name):
    optimizer, x, norms, expected = torch.optim.LBFGS(model.parameters()), torch.randn(9, 3), [], []

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - x.prod(1, keepdim=True)).square().mean()
        loss.backward()
        norms.append(norm_of(p.grad for p in model.parameters()))
        return loss

    with start(tmp_path, {"optimizer": optimizer}) as run:
        for _ in run.train(range(2)):
            norms.clear()
            assert optimizer.step(closure=closure) if by_name else optimizer.step(closure)
            expected.append(norms[0])
    assert len(norms) > 1
    assert curve(tmp_path, "grad_norm") == pytest.approx(expected, rel=1e-5)


def test_sparse_half_complex_frozen_and_unused_parameters(tmp_path):
    model = nn.Module()
    model.table = nn.Embedding(5, 2, sparse=True)
    model.small = nn.Parameter(torch.zeros(100, dtype=torch.float16))
    model.phase = nn.Parameter(torch.ones(1, dtype=torch.complex64))
    model.frozen = nn.Parameter(torch.ones(2, dtype=torch.int8), requires_grad=False)
    model.empty, model.unused = nn.Parameter(torch.ones(0)), nn.LazyLinear(2)
    optimizer, sink = torch.optim.SGD(model.parameters(), lr=1e-5), Sink()
    with start(tmp_path, {"model": model}, sink, histograms_every=1) as run:
        for _ in run.train([0]):
            total = model.table(torch.tensor([1, 1, 2])).sum() + model.small.float().sum()
            (1e4 * (total + model.phase.abs().sum())).backward()
            optimizer.step()
    assert curve(tmp_path, "grad_norm") == pytest.approx([1e4 * math.sqrt(2 * 4 + 2 + 100 + 1)])
    assert sink.records[0].media["gradients/model.table.weight"].buckets().max == 2e4


@pytest.mark.parametrize("rate", [0.5, torch.tensor(0.5)])
def test_the_learning_rate_is_the_one_that_the_step_used(tmp_path, model, rate):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate * 1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with start(tmp_path, {"optimizer": optimizer}, every=3) as run:
        for _ in run.train(range(7)):
            update(model, optimizer)
            scheduler.step()
    assert logged(tmp_path, "lr") == {1: 0.5, 3: 0.5**3, 6: 0.5**6}


def test_several_optimizers_and_groups_each_have_a_name(tmp_path, model):
    class Wrapper:
        def __init__(self, inner):
            self.step, self.param_groups = inner.step, inner.param_groups
            self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    groups = [{"params": model[0].weight, "name": "decay"}, {"params": model[0].bias, "lr": 0.2}]
    state = {
        "body": torch.optim.SGD(groups, lr=0.1),
        "head": Wrapper(torch.optim.SGD(model[2].parameters(), lr=0.3)),
    }
    other = torch.optim.SGD(model.parameters(), lr=0.4)
    with start(tmp_path, state) as run:
        for _ in run.train([0]):
            loss_of(model).backward()
            for optimizer in (other, *state.values()):
                optimizer.step()
    values = traincore.history(tmp_path)[0].values
    assert {k: v for k, v in values.items() if k.startswith(("lr", "grad"))} == {
        "lr/body/decay": 0.1,
        "lr/body/1": 0.2,
        "lr/head": 0.3,
        "grad_norm/body": pytest.approx(norm_of(p.grad for p in model[0].parameters())),
        "grad_norm/head": pytest.approx(norm_of(p.grad for p in model[2].parameters())),
    }


def test_the_scripts_own_value_stands(tmp_path, model):
    optimizer, unclipped = torch.optim.SGD(model.parameters()), []
    with start(tmp_path) as run:
        for _ in run.train(range(2)):
            loss_of(model).backward()
            unclipped.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
            if run.step == 1:
                run.log({"grad_norm": unclipped[0]})
            optimizer.step()
    assert curve(tmp_path, "grad_norm") == pytest.approx([unclipped[0], 0.01], rel=1e-4)


def test_histograms_of_weights_and_unscaled_gradients(tmp_path):
    model, sink = nn.Linear(4, 100_000, bias=False), Sink()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=True)
    nn.init.zeros_(model.weight)
    scaler = torch.amp.GradScaler("cpu")
    with start(tmp_path, {"net": model}, sink, every=None, histograms_every=2) as run:
        for _ in run.train(range(5)):
            scaler.scale(model(torch.arange(4.0)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [record.step for record in sink.records] == [2, 4]
    for record in sink.records:
        gradients = record.values["gradients/net.weight"].buckets()
        weights = record.values["weights/net.weight"].buckets()
        assert (gradients.min, gradients.max, weights.min) == (0, 3, -3 * record.step)
        assert 50_000 < gradients.total <= 2**16
        assert gradients.sum / gradients.total == pytest.approx(1.5, abs=0.001)


def test_time_for_data_and_computing_leaves_out_all_else(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(_step_timer, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    def loader():
        for _ in range(8):
            spend(3)
            yield

    with start(tmp_path, None, {"checkpoint": {"every_steps": 3}}, every=2) as run:
        run.on("checkpoint_start")(lambda: spend(100))
        run.on("step_end")(lambda: spend(100))
        for _ in run.epochs(2):
            spend(100)
            for _ in run.train(loader(), accumulate=2, length=8):
                spend(1)
                for _ in islice(run.evaluate(loader()), 8):
                    spend(100)
    steps = [1, 2, 4, 6, 8]
    assert logged(tmp_path, "data_seconds") == dict.fromkeys(steps, 6)
    assert logged(tmp_path, "compute_seconds") == dict.fromkeys(steps, 2)
    assert logged(tmp_path, "steps_per_second") == dict.fromkeys(steps, 1 / 8)


@pytest.mark.parametrize(
    ("device", "name"),
    [("cpu", "cpu_memory_mib"), pytest.param("cuda", "gpu_memory_mib", marks=pytest.mark.gpu)],
)
def test_memory_follows_an_allocation(tmp_path, device, name):
    held = []
    with start(tmp_path) as run:
        for size in run.train([1, 128 << 20]):
            held.append(torch.ones(size, dtype=torch.uint8, device=device))
    before, after = curve(tmp_path, name)
    assert after - before == pytest.approx(128, abs=16)


def test_it_changes_neither_weights_nor_generators_also_through_a_resume(tmp_path):
    plain = training.Job(accumulate=2, evaluate_every=3)
    monitor = {"every": 1, "histograms_every": 1, "non_finite": "stop"}
    job = replace(plain, plugins={**plain.plugins, "monitor": monitor})
    with pytest.raises(training.CrashError):
        training.train(tmp_path, job, training.crash_at("batch", 6))
    assert training.train(tmp_path, job) == training.plain(plain)
    assert list(logged(tmp_path, "grad_norm")) == list(range(1, 13))


def test_it_leaves_no_hook_or_thread_behind(tmp_path):
    hooks = dict(_global_optimizer_pre_hooks)
    with pytest.raises(training.CrashError), start(tmp_path):
        raise training.CrashError
    assert _global_optimizer_pre_hooks == hooks
    assert "traincore-monitor" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.slow
def test_a_compiled_optimizer_step_is_seen_but_the_monitor_is_not_traced(tmp_path, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    with start(tmp_path, every=2) as run:
        expected = {step: update(model, optimizer) for step in run.train(range(1, 5))}
    del expected[3]
    assert logged(tmp_path, "grad_norm") == pytest.approx(expected)
