"""`fit` with a distributed model, on real process groups."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import traincore
from support.fitting import Fitting, Points, bits, loss_fn
from support.fitting_ranks import fit_on_ranks
from support.ranks import results, run_ranks
from support.training import timeless


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_shared_once_a_step(compiled, tmp_path):
    job, shared = Fitting({"accumulate": 2}, epochs=1), []

    def count(state, bucket):
        shared.append(run.batch)
        return allreduce_hook(state, bucket)

    with job.run(tmp_path, []) as run:
        model = DistributedDataParallel(job.model)
        model.register_comm_hook(None, count)
        result = job.fit(run, model=torch.compile(model, backend="eager") if compiled else model)
    assert shared == [1, 3, 4]
    assert result == job.plain()[0]


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("in_state", [(), ("model",)])
def test_it_resumes_exactly_and_loads_into_a_bare_model(in_state, tmp_path):
    job = Fitting({"accumulate": 2, "average_decay": 0.8}, in_state=in_state, by_epoch=True)
    for steps in (4, None):
        with job.run(tmp_path, max_steps=steps) as run:
            result = job.fit(run, model=DistributedDataParallel(job.model))
    assert set(run.state) == {"model", "optimizer", "average"}
    assert result == job.plain()[0]
    traincore.load(tmp_path, {"average": job.build().model})
    assert bits(job.model) == result[1]


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    ("in_state", "message"), [(False, "must be in the run's state"), (True, "average_decay needs")]
)
def test_what_a_sharded_model_cannot_do_is_refused_at_once(in_state, message, tmp_path):
    job = Fitting({"average_decay": 0.8}).build()
    model = fully_shard(job.model, mesh=init_device_mesh("cpu", (1,)))
    run = traincore.Run(tmp_path, state={"model": model} if in_state else {}, plugins=[])
    with pytest.raises(traincore.ConfigError, match=message), run:
        job.fit(run, optimizer=torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("kind", ["replicated", "averaged", "sharded"])
def test_two_ranks_resume_exactly_and_end_with_the_best_weights(kind, tmp_path):
    first, second = results(run_ranks(2, fit_on_ranks, tmp_path, kind))
    for rank in (first, second):
        assert rank["broken"] == rank["unbroken"]
        assert rank["dry checkpoints"] == []
    assert timeless(tmp_path / "broken") == timeless(tmp_path / "unbroken")
    best = traincore.load(tmp_path / "broken", which="best")
    assert best.epoch == 1
    saved = best.state["average" if kind == "averaged" else "model"]
    assert first["broken"]["3.weight"] == second["broken"]["3.weight"] == saved["3.weight"].tolist()
    if kind != "sharded":  # whose ranks each keep their own batch statistics
        model, held_out = Fitting().build().model.eval(), Points(7).x
        model.load_state_dict(saved)
        loss = loss_fn(model, (held_out, held_out.argmax(1)))["loss"].item()
        assert best.metrics["val/loss"] == pytest.approx(loss, rel=1e-5)
