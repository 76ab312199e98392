"""Several ranks as real processes over gloo, and the jobs that they run."""

import json
import os
import random
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import traincore
from support.pages import run_page
from support.processes import Child, wait_until
from support.recording import Sink
from support.training import Augmented


def _rank_main(meeting_place, rank, size, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{meeting_place}/file", rank=rank, world_size=size)
    result = function(rank, *arguments)
    dist.destroy_process_group()
    return result


def run_ranks(size, function, *arguments):
    """Call `function(rank, *arguments)` on each rank, and return the finished children."""
    with tempfile.TemporaryDirectory() as place, ExitStack() as stack:
        children = [
            stack.enter_context(Child(_rank_main, place, rank, size, function, arguments))
            for rank in range(size)
        ]
        return [child.wait() for child in children]


def results(children):
    assert [child.code for child in children] == [0] * len(children), [c.output for c in children]
    return [child.result for child in children]


@dataclass
class Parallel:
    sharded: bool = False
    replicas: int = 1
    find_unused: bool = False
    epochs: int = 2
    signal_at: tuple | None = None
    """A rank, a step, and the signal that it then sends itself."""
    checkpoint: dict = field(default_factory=lambda: {"every_steps": 2})
    options: dict = field(default_factory=dict)


def whole(tree):
    if isinstance(tree, dict):
        return {key: whole(value) for key, value in tree.items()}
    if isinstance(tree, torch.Tensor):
        return (tree.full_tensor() if hasattr(tree, "full_tensor") else tree).tolist()
    return tree


def parallel_training(rank, folder, job):
    """With no folder, the plain loop."""
    torch.manual_seed(0)
    bare = nn.Sequential(nn.Linear(3, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 1))
    if job.sharded:
        shape = job.replicas, dist.get_world_size() // job.replicas
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        model = fully_shard(bare, mesh=mesh if job.replicas > 1 else mesh["shard"])
    else:
        model = DistributedDataParallel(bare, find_unused_parameters=job.find_unused)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(rank + 1)
    sampler = DistributedSampler(dataset := Augmented(48))
    loader, totals = DataLoader(dataset, 4, sampler=sampler), {"sum": 0.0}
    state = {"model": model, "optimizer": optimizer, "totals": totals}
    plugins = {"csv": {}, "checkpoint": job.checkpoint}
    run = folder and traincore.Run(folder, state=state, plugins=plugins, **job.options)
    with run or nullcontext():
        for epoch in run.epochs(job.epochs) if run else range(job.epochs):
            sampler.set_epoch(epoch)
            for x, y in run.train(loader) if run else loader:
                (loss := nn.functional.mse_loss(model(x), y)).backward()
                optimizer.step()
                optimizer.zero_grad()
                totals["sum"] += loss.item()
                if run:
                    run.log({"loss": loss})
                    if job.signal_at and job.signal_at[:2] == (rank, run.step):
                        run.checkpoints()
                        os.kill(os.getpid(), job.signal_at[2])
    return whole(model.state_dict()), whole(optimizer.state_dict()["state"]), totals


def on_its_own_disk(rank, folder, job):
    return parallel_training(rank, folder / f"disk of rank {rank}", job)


def uneven_logging(rank, folder):
    import torchmetrics  # slow, and the other jobs need none

    sink, accuracy = Sink(), torchmetrics.Accuracy("binary")
    with traincore.Run(folder, plugins=[sink]) as run:
        run.log({"size": 5} | ({"only": 1} if rank else {}))
        for _ in run.epochs(1):
            for x in run.train([1.0, 2.0]):
                if rank or x == 1:
                    run.log({"x": x + 10 * rank, f"rank{rank}": x}, weight=1 + rank)
            for x in run.evaluate([1.0, 2.0, 3.0][: 3 - 2 * rank]):
                accuracy.update(torch.tensor([rank]), torch.tensor([1]))
                run.log({"x": x + 10 * rank, "accuracy": accuracy}, weight=x)
            for x in run.evaluate([7.0] * rank, "lonely"):
                accuracy.update(torch.tensor([1]), torch.tensor([1]))
                run.log({"x": x, "accuracy": accuracy})
            if rank:
                run.alert("from afar")
                for x in run.evaluate([4.0], "own", local=True):
                    run.log({"x": x})
    alerts = [event.text for event in sink.events if isinstance(event, traincore.Alert)]
    shared = {k: v for k, v in run.metrics.items() if k.startswith(("val", "epoch", "lonely"))}
    return (run.rank, run.world_size, run.id), shared, len(sink.records), alerts


def asking(rank, folder):
    """Rank 1 alone asks for a checkpoint, and then for a stop; its losses alone improve."""
    saved, plugins = [], {"checkpoint": {"every_epochs": None, "monitor": "val/x", "keep_last": 9}}
    with traincore.Run(folder, plugins=plugins) as run:
        run.on("checkpoint_saved")(lambda checkpoint: saved.append(checkpoint.step))
        for epoch in run.epochs(9):
            for _ in run.train(range(5)):
                if rank == 1 and run.step == 2:
                    run.request_checkpoint()
                if rank == 1 and run.step == 17:
                    run.request_stop("enough")
            for _ in run.evaluate([0]):
                run.log({"x": [[1, 2, 3, 3], [9, 4, 4, 4]][rank][epoch]})
    return saved, run.step, str(run.outcome), run.outcome.reason


def deciding_by_clock_and_patience(rank, folder):
    """Rank 0's losses alone improve, and any time at all makes a save due."""
    saved, plugins = [], {"checkpoint": {"every_seconds": 0.001}, "early-stopping": {"patience": 2}}
    with traincore.Run(folder, plugins=plugins) as run:
        run.on("checkpoint_saved")(lambda checkpoint: saved.append(checkpoint.step))
        for epoch in run.epochs(9):
            list(run.train(range(4)))
            for _ in run.evaluate([0]):
                run.log({"loss": 2 * epoch if rank else -epoch})
    return saved, run.step, str(run.outcome)


def going_wrong(rank, folder, how):
    model = DistributedDataParallel(nn.Linear(1, 1))
    timeout = 2 if how == "evaluates alone before backward" else 600
    with traincore.Run(folder, plugins=["checkpoint"], rank_timeout=timeout) as run:
        for _ in run.epochs(2):
            for _ in run.train(range(3 + (how == "has more batches" and rank))):
                if (rank, run.step) == (1, 2):
                    if how == "raises":
                        raise KeyError("my own fault")
                    if how == "dies":
                        os.kill(os.getpid(), signal.SIGKILL)
                    if how == "evaluates alone before backward":
                        list(run.evaluate([0]))
                model(torch.ones(1)).sum().backward()
            if rank and how == "evaluates alone":
                list(run.evaluate([0]))


def losing_a_shard(rank, folder, kill):
    fsync = os.fsync

    def break_second_save(descriptor):
        name = str(Path(f"/proc/self/fd/{descriptor}").readlink())
        if "step-00000004" in name and threading.current_thread() is not threading.main_thread():
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(28, os.strerror(28))
        fsync(descriptor)

    if rank == 1:
        os.fsync = break_second_save
    parallel_training(rank, folder, Parallel(sharded=True))


def own_tables(rank, folder, max_steps):
    """Each rank changes one row of a table that nothing keeps in step."""
    table = nn.Embedding.from_pretrained(torch.zeros(5000, 2), freeze=False)
    with traincore.Run(
        folder, state={"table": table}, plugins=["checkpoint"], max_steps=max_steps
    ) as run:
        for _ in run.train(range(4)):
            table.weight.data[7 + rank] += 1
        print(table.weight.data[7:9, 0].tolist(), flush=True)
        if rank:
            sys.exit(0)


def ctrl_c_heard_first_from_another_rank(rank, folder):
    with traincore.Run(folder, plugins=["checkpoint"]) as run:
        for _ in run.train(range(9)):
            if run.step == 2:
                if rank:
                    wait_until(lambda: run._attempt._signals.received)
                signal.raise_signal(signal.SIGINT)


def run_page_on_rank(rank, folder, page):
    os.chdir(folder)
    dist.init_process_group = dist.destroy_process_group = lambda *_: None  # the test's is open
    run_page(page)


if __name__ == "__main__":  # under torchrun
    dist.init_process_group("gloo")
    rank, attempt = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]
    kill = (1, 9, signal.SIGKILL) if "kill" in sys.argv and attempt == "0" else None
    result = parallel_training(rank, Path(sys.argv[1], "run"), Parallel(signal_at=kill))
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(result))
    dist.destroy_process_group()
