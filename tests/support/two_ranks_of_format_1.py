"""The job that wrote `end_to_end/format-1-ranks/`. Its arithmetic is exact on any machine."""

import random

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import traincore


def train(rank, folder, max_steps=None):
    random.seed(rank)
    model, drawn = torch.nn.Linear(1, 4, bias=False), {"values": ()}
    torch.nn.init.zeros_(model.weight)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    state = {"model": model, "optimizer": optimizer, "drawn": drawn}
    with traincore.Run(folder, state=state, plugins=["checkpoint"], max_steps=max_steps) as run:
        for _ in run.train(range(6)):
            drawn["values"] += (x := random.randrange(8),)
            (model(torch.tensor([float(x)])) @ torch.arange(4.0)).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log({"x": x})
    return model.weight.full_tensor().tolist(), drawn
