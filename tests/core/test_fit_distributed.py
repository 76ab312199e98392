"""`fit` with a `DistributedDataParallel` model, on a real process group of one rank."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import traincore
from support.fitting import Fitting, bits


@pytest.fixture(autouse=True)
def _process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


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
