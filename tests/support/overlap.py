"""Saving at every step with `overlap`, where each step writes before the copy has begun."""

import copy
import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import nn

import traincore
from traincore._loop.boundaries import Boundaries
from traincore_checkpoint._overlap import OverlappedCopy
from traincore_checkpoint._staging import StagingBuffer
from traincore_checkpoint._store import CheckpointStore

WIDTH = 192  # a square weight of this width is large enough to be copied later
OPTIONS = {"overlap": True, "every_steps": 1, "every_epochs": None, "keep_last": 99}


@contextmanager
def late_copies():
    """Hold each background copy until its commit is needed. Gives the tensors that were left."""
    may_copy, left = threading.Event(), []
    add, start, finish = OverlappedCopy.add, OverlappedCopy.start, OverlappedCopy.finish

    def noted_add(self, target, source):
        if is_left := add(self, target, source):
            left.append(source.shape)
        return is_left

    def held_start(self, gpus):
        may_copy.clear()
        start(self, gpus)

    def held_finish(self):
        assert may_copy.wait(120)
        return finish(self)

    def releasing(owner, name):
        wait = getattr(owner, name)
        return patch.object(owner, name, lambda self: (may_copy.set(), wait(self))[1])

    with (
        patch.multiple(OverlappedCopy, add=noted_add, start=held_start, finish=held_finish),
        releasing(Boundaries, "wait_for_commit"),
        releasing(CheckpointStore, "wait"),
    ):
        try:
            yield left
        finally:
            may_copy.set()


def contents_of(state):
    return {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}


def tensors_of(tree):
    if isinstance(tree, dict):
        return [tensor for value in tree.values() for tensor in tensors_of(value)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def saved_tensors(folder):
    """Each checkpoint's tensors, by step."""
    paths = sorted(folder.glob("checkpoints/step-*"))
    return {each.step: tensors_of(dict(each.state)) for each in map(traincore.load, paths)}


def check_every_step(folder, state, step, steps=4):
    """Each checkpoint must hold its own step's values. Returns the addresses after each step."""
    expected, addresses = {}, []
    with traincore.Run(folder, state=state, plugins={"checkpoint": OPTIONS}) as run:
        for _ in run.train(range(steps)):
            step()
            live = tensors_of(contents_of(state))
            addresses.append([tensor.data_ptr() for tensor in live])
            expected[run.step] = [tensor.detach().to("cpu", copy=True) for tensor in live]
    torch.testing.assert_close(saved_tensors(folder), expected, rtol=0, atol=0)
    return addresses


def on_ranks(rank, folder):
    """For DDP and FSDP2: how many tensors were left for later, and the values after each step."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    wrappers = {
        "ddp": lambda bare: nn.parallel.DistributedDataParallel(bare, gradient_as_bucket_view=True),
        "fsdp": lambda bare: fully_shard(bare, mesh=init_device_mesh("cpu", (2,))),
    }
    found = {}
    for name, wrap in wrappers.items():
        torch.manual_seed(0)
        model, expected = wrap(nn.Linear(WIDTH, 2 * WIDTH)), {}
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        state, plugins = {"model": model, "optimizer": optimizer}, {"checkpoint": OPTIONS}
        with (
            late_copies() as left,
            traincore.Run(folder / name, state=state, plugins=plugins) as run,
        ):
            for _ in run.train(range(3)):
                model(torch.randn(2, WIDTH) + rank).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                live = tensors_of(contents_of(state))
                whole = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in live]
                expected[run.step] = copy.deepcopy(whole)
        torch.distributed.barrier()
        torch.testing.assert_close(saved_tensors(folder / name), expected, rtol=0, atol=0)
        found[name] = len(left)
    return found


def by_overhead_on_ranks(rank, folder):
    """Rank 1's shards are slow to copy. Returns each save's step and cost."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def slow_copy(self, files, copy=StagingBuffer.copy):
        time.sleep(0.2 * rank)
        return copy(self, files)

    model, saved = fully_shard(nn.Linear(2, 4), mesh=init_device_mesh("cpu", (2,))), []
    plugins = {"checkpoint": {"max_overhead": 0.9}}
    with (
        patch.object(StagingBuffer, "copy", slow_copy),
        traincore.Run(folder, state={"model": model}, plugins=plugins) as run,
    ):
        run.on("checkpoint_saved")(lambda checkpoint: saved.append(checkpoint))
        for _ in run.train(range(10**6)):
            time.sleep(0.005)
            if len(saved) == 2:
                run.request_stop()
    return [(each.step, each.cost) for each in saved]


def with_and_without_overlap(folder, train):
    """Call `train(folder, options)` both ways, with every tensor counted as large.

    Returns how many checkpoints were compared, and how many tensors were left for later.
    """
    train(folder / "plain", OPTIONS | {"overlap": False})
    with patch("traincore_checkpoint._staging._LARGE", 1), late_copies() as left:
        train(folder / "overlap", OPTIONS)
    expected = saved_tensors(folder / "plain")
    torch.testing.assert_close(saved_tensors(folder / "overlap"), expected, rtol=0, atol=0)
    return len(expected), len(left)
