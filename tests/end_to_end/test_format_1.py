"""`format-1/` was written by version 0.1.0, and every later version must open and resume it.

It is `script` below, stopped without a save at step 5 and again at step 8. Its arithmetic is exact,
so it resumes to the same values on any machine.
"""

import random
import shutil
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import traincore
from support import two_ranks_of_format_1
from support.ranks import results, run_ranks
from support.training import timeless, timeless_csv

FOLDER = Path(__file__).with_name("format-1")


def script(folder, stop_at=None):
    random.seed(0)
    torch.manual_seed(0)
    model, totals = torch.nn.Linear(1, 1, bias=False), {"seen": (), "words": {"é": 1}}
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    loader = DataLoader(range(5), shuffle=True, generator=torch.Generator().manual_seed(1))
    state = {"model": model, "optimizer": optimizer, "totals": totals}
    plugins = {"csv": {}, "checkpoint": {"every_steps": 7, "keep_last": 1, "monitor": "val/weight"}}
    with traincore.Run(folder, state=state, plugins=plugins, hparams={"lr": 0.5}) as run:
        for _ in run.epochs(3):
            for x in run.train(loader):
                (loss := model(x + float(random.randrange(4))).sum()).backward()
                optimizer.step()
                optimizer.zero_grad()
                totals["seen"] += (x.item(),)
                run.log({"loss": loss, "x": x})
                if run.step == stop_at:
                    run.request_stop(save=False)
            for _ in run.evaluate([0]):
                run.log({"weight": model.weight})
    return model.weight.item(), totals


def test_it_opens_whole_and_resumes_in_mid_epoch(tmp_path, caplog):
    folder = shutil.copytree(FOLDER, tmp_path / "run")
    run_id = traincore.read_run(folder).id
    assert [record.step for record in traincore.history(folder)] == [
        1,
        2,
        3,
        4,
        5,
        5,
        5,
        6,
        7,
        8,
        8,
    ]
    assert len(traincore.history(folder, attempt=1)) == 6
    assert traincore.load(folder, which="best").step == 5

    assert script(folder) == script(tmp_path / "unbroken")
    assert timeless(folder) == timeless(tmp_path / "unbroken")
    assert timeless_csv(folder) == timeless_csv(tmp_path / "unbroken")
    assert traincore.read_run(folder).id == run_id
    assert traincore.read_run(folder).attempts[-1]["resumed_from"].endswith("step-00000007")
    assert not caplog.messages


def test_a_sharded_run_with_each_ranks_own_state_resumes_and_loads(tmp_path):
    """`format-1-ranks/` was stopped at step 3, with rank 1's own state gathered by rank 0."""
    folder = shutil.copytree(FOLDER.with_name("format-1-ranks"), tmp_path / "run")
    (weight, _), _ = results(run_ranks(2, two_ranks_of_format_1.train, tmp_path / "three", 3))
    assert traincore.load(folder).state["model"]["weight"].tolist() == weight

    children = run_ranks(2, two_ranks_of_format_1.train, folder)
    unbroken = run_ranks(2, two_ranks_of_format_1.train, tmp_path / "unbroken")
    assert results(children) == results(unbroken)
    assert traincore.read_run(folder).attempts[-1]["from_step"] == 3
    assert timeless(folder) == timeless(tmp_path / "unbroken")
    assert "traincore:" not in children[0].output
