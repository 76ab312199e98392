"""Jobs for several ranks that end while rank 0, or a commit, still has work to do."""

import os
import signal
import threading
import time
from contextlib import suppress

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import traincore
from support.processes import wait_until


def end_in_each_way(rank, folder, ways):
    """Returns, for each way to end, whether rank 0's sink had closed when this rank got out."""
    return {way: _has_closed_after(way, rank, folder / way) for way in ways}


def _has_closed_after(way, rank, folder):
    class SlowToClose:
        @traincore.hookimpl
        def close_sink(self):
            time.sleep(1)
            (folder / "closed").touch()

    endings = suppress(SystemExit, KeyError, traincore.RankError)
    with endings, traincore.Run(folder, plugins=["checkpoint", SlowToClose()]) as run:
        for _ in run.train(range(5)):
            if run.step == 2 and (way, rank) == ("signal", 1):
                signal.raise_signal(signal.SIGTERM)
            if run.step == 2 and way in (f"rank {rank} raises", "all raise"):
                raise KeyError
    return (folder / "closed").exists()


def fail_during_a_commit(rank, folder, is_disk_full):
    """Rank 0 raises before rank 1 has written its shards, and rank 1 waits in a collective."""
    fsync = os.fsync

    def late_fsync(descriptor):
        if threading.current_thread() is not threading.main_thread():
            wait_until((folder / "raised").exists)
            time.sleep(0.3)
            if is_disk_full:
                raise OSError(28, os.strerror(28))
        fsync(descriptor)

    if rank == 1:
        os.fsync = late_fsync
    model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    plugins = {"checkpoint": {"every_steps": 1}}
    with traincore.Run(folder, state={"model": model}, plugins=plugins) as run:
        for _ in run.train(range(5)):
            if (rank, run.step) == (0, 2):
                (folder / "raised").touch()
                raise KeyError("my own fault")
            model(torch.ones(2)).sum().backward()
