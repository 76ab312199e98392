"""Gradients that are pending at a save resume exactly, and the others are not stored."""

from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import traincore
from support.ranks import results, run_ranks
from support.scripts import assert_exact
from traincore import Run


class Job:
    """Two models with an optimizer each, a sparse embedding and a bare tensor."""

    def __init__(self, **options):
        torch.manual_seed(0)
        self.model, self.critic = nn.Linear(3, 3), nn.Linear(3, 1)
        self.table = nn.Embedding(9, 3, sparse=True)
        self.scale = torch.ones((), requires_grad=True)
        self.optimizer = torch.optim.AdamW([*self.model.parameters(), self.scale], 0.1, **options)
        self.critics = torch.optim.SGD(self.critic.parameters(), 0.1, momentum=0.5)
        self.tables = torch.optim.SparseAdam(self.table.parameters(), 0.1)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**130 / 16)

    def loss(self):
        return (self.model(torch.randn(3)) * self.scale).square().sum()

    def update(self, **options):
        self.optimizer.step()
        self.optimizer.zero_grad(**options)


def clears_after(job, step):
    job.loss().backward()
    job.update()


def clears_before(job, step, **options):
    job.optimizer.zero_grad(**options)
    job.loss().backward()
    nn.utils.clip_grad_norm_(job.model.parameters(), 1.0)
    job.optimizer.step()


def zeroes_before(job, step):
    clears_before(job, step, set_to_none=False)


def zeroes_after_and_skips_a_parameter(job, step):
    (job.loss() if step % 3 == 1 else job.model(torch.randn(3)).sum()).backward()
    job.update(set_to_none=False)


def gan(job, step):
    job.critics.zero_grad()
    job.critic(job.model(torch.randn(3)).detach()).sum().backward()
    job.critics.step()
    job.optimizer.zero_grad()
    job.critic(job.model(torch.randn(3))).square().sum().backward()
    job.optimizer.step()


def gan_with_the_generator_first(job, step):
    job.optimizer.zero_grad()
    job.critic(job.model(torch.randn(3))).square().sum().backward()
    job.optimizer.step()
    job.critic.zero_grad(set_to_none=False)
    job.critic(job.model(torch.randn(3)).detach()).sum().backward()
    job.critics.step()


def scaled_and_cleared_before(job, step):
    job.optimizer.zero_grad()
    job.scaler.scale(100 * job.loss()).backward()
    job.scaler.step(job.optimizer)
    job.scaler.update()


def updates_by_hand(job, step):
    job.model.zero_grad()
    job.model(torch.randn(3)).square().sum().backward()
    with torch.no_grad():
        for parameter in job.model.parameters():
            parameter -= 0.1 * parameter.grad


def accumulates(job, step):
    job.loss().backward()
    if step % 4 == 0:
        job.update()


def accumulates_and_clears_before(job, step):
    if step % 4 == 1:
        job.optimizer.zero_grad(set_to_none=step < 8)
    job.loss().backward()
    if step % 4 == 0:
        job.optimizer.step()


def begins_to_accumulate(job, step):
    (clears_before if step < 13 else accumulates_and_clears_before)(job, step)


def never_clears(job, step):
    job.loss().backward()
    job.optimizer.step()


def forgets_the_bare_tensor(job, step):
    job.model.zero_grad()
    never_clears(job, step)


def updates_at_the_top(job, step):
    job.update()
    job.loss().backward()


def gan_that_uses_its_leftovers(job, step):
    job.critic(job.model(torch.randn(3)).detach()).sum().backward()
    job.critics.step()
    job.critics.zero_grad()
    job.critic(job.model(torch.randn(3))).square().sum().backward()
    job.update()


def accumulates_scaled(job, step):
    job.scaler.scale(1e-3 * job.loss()).backward()
    if step % 4 == 0:
        job.scaler.step(job.optimizer)
        job.scaler.update()
        job.optimizer.zero_grad()


def accumulates_sparse(job, step):
    job.table(torch.randint(9, (4,))).square().sum().backward()
    if step % 4 == 0:
        job.tables.step()
        job.tables.zero_grad(set_to_none=step < 8)


ORDINARY = [
    *(clears_after, clears_before, zeroes_before, zeroes_after_and_skips_a_parameter, gan),
    *(gan_with_the_generator_first, scaled_and_cleared_before, updates_by_hand),
]
PENDING = [
    *(accumulates, accumulates_and_clears_before, begins_to_accumulate, never_clears),
    *(forgets_the_bare_tensor, updates_at_the_top, gan_that_uses_its_leftovers),
    *(accumulates_scaled, accumulates_sparse),
]


def train(folder, step, *, every=7, kill=None, adds=False, loader=range(5), **options):
    job = Job(**options)
    plugins = {"checkpoint": {"every_steps": every, "every_epochs": None, "keep_last": 99}}
    with Run(folder, state={} if adds else vars(job), plugins=plugins) as run:
        for name, thing in vars(job).items():
            run.add_state(name, thing)
        for _ in run.epochs(4):
            for _ in run.train(loader):
                if run.step == kill:
                    raise InterruptedError
                step(job, run.step)
    modules = job.model, job.critic, job.table
    return [job.scale.item(), *(p.tolist() for each in modules for p in each.parameters())]


def stored(folder):
    """The names of the gradients whose values each checkpoint holds."""
    internals = (traincore.load(path)._snapshot.internal for path in sorted(folder.glob("*/step*")))
    return [[k for k, v in each["gradients"].items() if v is not None] for each in internals]


@pytest.mark.parametrize(
    ("step", "job"),
    [
        *((step, {}) for step in PENDING + ORDINARY),
        *((step, {"every": 5, "adds": True, "fused": True}) for step in PENDING[:4]),
    ],
)
def test_a_resume_is_exact_and_silent(step, job, tmp_path, caplog):
    for kill in (8, 16):
        with pytest.raises(InterruptedError):
            train(tmp_path / "cut", step, kill=kill, **job)
    assert train(tmp_path / "cut", step, **job) == train(tmp_path / "whole", step, **job)
    assert caplog.messages == []


def test_accumulation_that_begins_after_the_watch_is_noticed(tmp_path):
    with pytest.raises(InterruptedError):
        train(tmp_path / "cut", begins_to_accumulate, every=13, kill=15)
    resumed = train(tmp_path / "cut", begins_to_accumulate)
    assert resumed == train(tmp_path / "whole", begins_to_accumulate)


@pytest.mark.parametrize(
    ("step", "options"), [*((step, {}) for step in ORDINARY), (clears_before, {"fused": True})]
)
def test_an_ordinary_checkpoint_holds_none(step, options, tmp_path):
    train(tmp_path, step, every=18 if step is scaled_and_cleared_before else 7, **options)
    assert stored(tmp_path) in ([[]] * 2, [[]] * 3)


def test_only_the_gradients_that_matter_are_stored_and_load_ignores_them(tmp_path):
    train(tmp_path, forgets_the_bare_tensor)
    assert stored(tmp_path) == [["scale"]] * 3
    traincore.load(tmp_path, vars(job := Job()))
    assert job.scale.grad is None


def test_gradients_survive_repeated_code_and_a_replayed_loader(tmp_path, caplog):
    class Replayed:
        def __iter__(self):
            return iter(range(5))

    def script(folder, kill=None):
        job = Job()
        with Run(folder, state=vars(job), plugins={"checkpoint": {"every_steps": 1}}) as run:
            for _ in run.epochs(3):
                job.optimizer.zero_grad()
                job.loss().backward()
                for _ in run.train(Replayed()):
                    if run.step == kill:
                        raise InterruptedError
                    job.loss().backward()
                job.optimizer.step()
        return job.model.weight.tolist()

    with pytest.raises(InterruptedError):
        script(tmp_path / "cut", kill=8)
    assert script(tmp_path / "cut") == script(tmp_path / "whole")
    assert caplog.messages == []


def test_no_hook_stays_between_saves_or_after_the_run(tmp_path):
    job, hooked = Job(), []
    with Run(tmp_path, state=vars(job), plugins={"checkpoint": {"every_steps": 10}}) as run:
        for step in run.steps(13):
            hooked += [run.step] if job.model.weight._backward_hooks is not None else []
            clears_before(job, step)
    assert hooked == [2, 3, 4, 5, 12, 13]
    assert job.model.weight._backward_hooks is None


def accumulate_on_rank(rank, folder, kind, group):
    def script(name, kill=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))
        if kind == "sharded":
            model = fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        else:
            model = DistributedDataParallel(model)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        torch.manual_seed(rank)
        state = {"model": model, "optimizer": optimizer}
        with Run(folder / name, state=state, plugins=["checkpoint"], max_steps=kill) as run:
            for step in run.steps(12):
                if step % group == 0:
                    optimizer.zero_grad()
                is_last = step % group == group - 1
                with model.no_sync() if kind == "no_sync" and not is_last else nullcontext():
                    model(torch.randn(2, 3)).square().sum().backward()
                if is_last:
                    optimizer.step()
        return [getattr(p, "to_local", p.detach)().tolist() for p in model.parameters()]

    script("cut", kill=6)
    return script("cut") == script("whole")


@pytest.mark.parametrize(
    ("kind", "group"),
    [("no_sync", 4), ("synced", 4), ("sharded", 4), ("synced", 1), ("sharded", 1)],
)
def test_each_rank_gets_its_own_gradients_back(kind, group, tmp_path):
    children = run_ranks(2, accumulate_on_rank, tmp_path, kind, group)
    assert results(children) == [True, True]
    assert not any("traincore:" in child.output for child in children)
    assert len(stored(tmp_path / "cut")[0]) == (4 if group > 1 else 0)
    first = min((tmp_path / "cut").glob("*/step*"))
    own = safetensors.torch.load_file(first / "traincore.rank-00001.safetensors")
    assert any(name.startswith("gradients.") for name in own) == (kind == "no_sync")


@pytest.mark.parametrize("crash_at", [6, 11])
def test_gradients_that_pile_up_before_their_group_is_added_are_restored(crash_at, tmp_path):
    def script(run, parts):
        parts.optimizer = torch.optim.SGD(parts.model[3].parameters(), 0.01, momentum=0.9)
        run.add_state("head", parts.optimizer)
        for epoch in run.epochs(3):
            if epoch == 2:
                parts.optimizer.add_param_group({"params": parts.model[0].parameters()})
            for batch in run.train(parts.loader):
                parts.update(run, batch)

    assert_exact(tmp_path, script, crash_at)
