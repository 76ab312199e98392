"""A script for real launchers, which trains slowly in the current folder until it is told to end.

While the file `slow` exists, each step takes a fifth of a second. Closing the sink takes as many
seconds as the file `closing` says, and then adds the outcome to `outcomes`. The script fails
at its start if the file `broken` exists.
"""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import traincore

STEPS = 1200


class SlowToClose:
    @traincore.hookimpl
    def close_sink(self, outcome):
        time.sleep(float(Path("closing").read_text()) if Path("closing").exists() else 0)
        with Path("outcomes").open("a") as file:
            print(outcome, file=file)


def train_in(rank, folder):
    os.chdir(folder)
    torch.manual_seed(0)
    x = torch.randn(STEPS * 2, 4)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    loader = DataLoader(data, 2, sampler=DistributedSampler(data))
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(rank)
    plugins = {"checkpoint": {"every_epochs": None}, "slow": SlowToClose()}
    state = {"model": model, "optimizer": optimizer}
    with traincore.Run("run", state=state, plugins=plugins, close_timeout=120) as run:
        for epoch in run.epochs(2):
            loader.sampler.set_epoch(epoch)
            for x, y in run.train(loader):
                (loss := nn.functional.mse_loss(model(x), y)).backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log({"loss": loss})
                if Path("slow").exists():
                    Path("training").touch()
                    time.sleep(0.2)
    return [parameter.tolist() for parameter in model.parameters()]


if __name__ == "__main__":
    assert not Path("broken").exists()
    dist.init_process_group("gloo")
    weights = train_in(dist.get_rank(), ".")
    Path(f"weights-{dist.get_rank()}.json").write_text(json.dumps(weights))
    dist.destroy_process_group()
