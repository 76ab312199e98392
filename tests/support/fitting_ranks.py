"""What each of two ranks does in the tests of `fit`."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import traincore
from support.fitting import Fitting, Points, loss_fn
from support.ranks import whole


def fit_on_ranks(rank, folder, kind):
    def attempt(name, max_steps=None, **options):
        job = Fitting({"schedule_on": "val/loss", "accumulate": 2, "clip_norm": 0.5}).build()
        if kind == "sharded":
            model = fully_shard(job.model, mesh=init_device_mesh("cpu", (2,)))
            job.optimizer, job.scheduler = torch.optim.AdamW(model.parameters(), lr=0.05), None
        else:
            model = DistributedDataParallel(job.model)
        traincore.seed(rank)
        points, held_out = Points(40), Points(7).x
        # Uneven shares, but a sharded model needs as many batches on each rank.
        batches = (held_out[:4], held_out[4:])[rank].split(4 if kind == "sharded" else 3)
        plugins = {"checkpoint": {"monitor": "val/score"}}
        state = {"model": model} if kind == "sharded" else {}
        with traincore.Run(folder / name, state=state, plugins=plugins, max_steps=max_steps) as run:
            job.fit(
                run,
                model=model,
                loss_fn=lambda *given: loss_fn(*given) | {"score": abs(run.epoch - 1)},
                train=DataLoader(points, 4, sampler=DistributedSampler(points)),
                val=[(x, x.argmax(1)) for x in batches],
                average_decay=0.5 if kind == "averaged" else None,
                load_best=max_steps is None,
                **options,
            )
        return whole(job.model.state_dict()), run.checkpoints()

    for steps in (2, 6):
        attempt("broken", steps)
    return {
        "broken": attempt("broken")[0],
        "unbroken": attempt("unbroken")[0],
        "dry checkpoints": attempt("dry", dry_batches=2)[1],
    }
