"""Jobs for child processes: several runs in one process, and one run on several ranks."""

import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from support.recording import rows
from support.resuming import numbers_in
from support.training import Augmented, Stream
from traincore import Run, seed

SAVING = {"checkpoint": {"every_steps": 1}}


def accelerated_histories(rank, folder):
    """For each kind of prepared loader: the history unbroken, and after stops at several steps."""
    size = str(dist.get_world_size())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1")
    from accelerate import Accelerator, DataLoaderConfiguration  # slow, and only this job needs it

    def history(name, config, data, stops):
        for max_steps in (*stops, None):
            seed(0)
            accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
            assert accelerator.num_processes == dist.get_world_size()
            loader = accelerator.prepare(DataLoader(data(11), 2, shuffle=data is Augmented))
            with Run(folder / name, plugins=SAVING, max_steps=max_steps) as run:
                for _ in run.epochs(3):
                    for batch in run.train(loader):
                        run.log({f"rank {rank}": numbers_in(batch) + torch.rand(()).item()})
        return rows(folder / name) if rank == 0 else None

    kinds = [({}, Augmented), ({"use_seedable_sampler": True}, Augmented), ({}, Stream)]
    return [
        [history(f"{index}-{len(stops)}", *kind, stops) for stops in ((), (2, 3, 4, 8))]
        for index, kind in enumerate(kinds)
    ]


def bare_model_in_state(rank, folder, how):
    """Train under a wrapper that is not in state, stop, and resume.

    Returns how many parameters the run took to be synced, its hooks, and whether it was exact.
    """

    def train(name, max_steps):
        torch.manual_seed(0)
        bare = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        model = DistributedDataParallel(
            torch.compile(bare, backend="eager", fullgraph=True) if how == "compiled" else bare
        )
        model = bare if how == "unwrapped" else model
        state = {"model": bare, "optimizer": torch.optim.SGD(bare.parameters(), 0.001, 0.9)}
        torch.manual_seed(rank)
        with Run(folder / name, state=state, plugins=SAVING, max_steps=max_steps) as run:
            for _ in run.train(range(4)):
                (model(torch.randn(4, 3)) - 1).pow(4).sum().backward()
                state["optimizer"].step()
                state["optimizer"].zero_grad()
            synced = len(run._attempt._ranks.ddp.synced_parameters())
        return synced, len(bare._forward_pre_hooks), str(bare.state_dict())

    *found, unbroken = train("unbroken", None)
    train("resumed", 2)
    return *found, train("resumed", None)[2] == unbroken


def signal_in_an_inner_run(folder, number):
    with Run(folder / "outer", plugins=SAVING) as outer:
        for step in outer.train(range(4)):
            if step == 2:
                with Run(folder / "inner", plugins=SAVING) as inner:
                    for _ in inner.train(range(4)):
                        signal.raise_signal(number)


def signal_before_an_inner_run(folder, grace, then=None):
    """`then` is a second signal, or "stall", for the inner run's first step."""
    number = signal.SIGINT if grace > 1 else signal.SIGTERM
    with Run(folder / "outer", plugins=SAVING, grace=grace) as outer:
        for _ in outer.train(range(4)):
            inner = Run(folder / "inner", plugins=SAVING)
            signal.raise_signal(number)
            with inner:
                for _ in inner.train(range(4)):
                    if then == "stall":
                        time.sleep(600)
                    elif then is not None:
                        signal.raise_signal(then)


def handlers_after_overlapping_runs(folder):
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
    before = list(map(signal.getsignal, numbers))
    first, second = (Run(folder / name, plugins=[]).__enter__() for name in ("first", "second"))
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    return list(map(signal.getsignal, numbers)) == before
