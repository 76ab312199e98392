import pytest
import torch
from torch import nn

import traincore
from support.recording import rows
from traincore import Run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]


def test_logging_never_syncs_the_device(tmp_path):
    total = torch.zeros((), device="cuda")
    with Run(tmp_path, plugins=["csv", "checkpoint"]) as run:
        for _ in run.train(range(2000)):
            if run.step == 1:
                torch.cuda.set_sync_debug_mode("error")
            total += 1
            run.log({"total": total}, weight=total)
            if run.step == 2000:
                torch.cuda.set_sync_debug_mode("default")
    assert [values["total"] for *_, values in rows(tmp_path)[:-1]] == list(range(1, 2001))


def train(folder, max_steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(600, 600), nn.Dropout(), nn.Linear(600, 1)).cuda()
    optimizer, totals = torch.optim.Adam(model.parameters(), fused=True), {}
    state = {"model": model, "optimizer": optimizer, "totals": totals}
    with Run(folder, state=state, plugins=["checkpoint"], max_steps=max_steps) as run:
        for _ in run.train(range(6)):
            (loss := model(torch.randn(8, 600, device="cuda")).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            totals["loss"] = totals.get("loss", 0) + loss.detach()
    return [tensor.tolist() for tensor in (*model.parameters(), totals["loss"])]


def test_a_resume_restores_the_devices_generator_and_tensors(tmp_path):
    train(tmp_path / "resumed", 3)
    assert train(tmp_path / "resumed", None) == train(tmp_path / "unbroken", None)
    assert traincore.load(tmp_path / "resumed").state["totals"]["loss"].is_cpu


def test_the_staging_buffer_is_pinned(tmp_path):
    with Run(tmp_path, state={"model": nn.Linear(600, 600).cuda()}, plugins=["checkpoint"]) as run:
        list(run.train([0]))
        assert run.plugins["checkpoint"]._store._staging._bytes.is_pinned()
