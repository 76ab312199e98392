"""Saving and restoring a model under FSDP2 and its Adam, beside `torch.distributed.checkpoint`.

Each figure is that of the slowest or largest rank. For the wait the rivals take turns, and for the
memory each has processes of its own.
"""

import ctypes
import itertools
import statistics
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import traincore
from benchmarks.harness import scratch
from benchmarks.saving import resident
from support.ranks import results, run_ranks

WIDTH, LAYERS, SAVES = 1024, 40, 9
STATE_MIB = 3 * LAYERS * WIDTH * WIDTH * 4 / 2**20  # the weights, and Adam's two moments
PLUGINS = {"checkpoint": {"every_epochs": None, "keep_last": 1}}


def build(width=WIDTH):
    torch.set_num_threads(1)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layers = [fully_shard(nn.Linear(width, width, False), mesh=mesh) for _ in range(LAYERS)]
    model = fully_shard(nn.Sequential(*layers), mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), foreach=False)


def build_trained(width=WIDTH):
    model, optimizer = build(width)
    model(torch.ones(1, width)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def reset_peak():
    """Returns the memory in use, in MiB."""
    dist.barrier()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def in_shards(mib):
    return mib / (STATE_MIB / dist.get_world_size())


def wait_of(start_save):
    """A wait ends when all ranks have gone on, since the next step begins with a collective."""
    dist.barrier()
    start = time.perf_counter()
    finish = start_save()
    dist.barrier()
    waited = time.perf_counter() - start
    finish()
    return waited * 1e3


@contextmanager
def traincore_saver(model, optimizer, folder):
    state = {"model": model, "optimizer": optimizer}
    with traincore.Run(folder, state=state, plugins=PLUGINS) as run:
        next(steps := run.train(itertools.count()))

        def start_save():
            run.request_checkpoint(on_all_ranks=True)
            next(steps)
            return run.checkpoints

        yield start_save
        run.request_stop(save=False)
        list(steps)


@contextmanager
def dcp_saver(model, optimizer, folder):
    group = dist.new_group(backend="gloo")  # or its thread's collectives race with our barrier

    def start_save():
        state = {"model": model.state_dict(), "optimizer": get_state_dict(model, optimizer)[1]}
        return dcp.async_save(state, checkpoint_id=folder, process_group=group).result

    yield start_save


def waits(rank, folder, width):
    state = build_trained(width)
    with dcp_saver(*state, folder / "a") as theirs, traincore_saver(*state, folder / "b") as ours:
        rounds = [(wait_of(theirs), wait_of(ours)) for _ in range(SAVES + 1)]
    return [statistics.median(each) for each in zip(*rounds[1:], strict=True)]


def save(rank, saver, folder):
    state = build_trained()
    before = reset_peak()
    with saver(*state, folder) as start_save:
        for _ in range(3):
            start_save()()
        return [in_shards(resident("VmHWM") - before)]


def restore_with_traincore(model, optimizer, folder):
    with traincore.Run(folder, state={"model": model, "optimizer": optimizer}, plugins=PLUGINS):
        return time.perf_counter()


def restore_with_dcp(model, optimizer, folder):
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return time.perf_counter()


def restore(rank, restore_with, folder):
    """The memory is the peak beyond the restored state, of which Adam's moments are new."""
    model, optimizer = build()
    before, start = reset_peak(), time.perf_counter()
    end = restore_with(model, optimizer, folder)
    return (end - start) * 1e3, in_shards(resident("VmHWM") - before) - 2 / 3


def largest(size, job, *arguments):
    return list(map(max, zip(*results(run_ranks(size, job, *arguments)), strict=True)))


def main():
    print("\n| wait for a save under FSDP2 | ranks | `async_save`, ms | traincore, ms | ratio |")
    print("|---|--:|--:|--:|--:|")
    for scale, size in itertools.product((1, 2), (1, 2, 4)):
        with scratch() as folder:
            theirs, ours = largest(size, waits, folder, scale * WIDTH)
        figures = f"{theirs:.0f} | {ours:.0f} | {ours / theirs:.2f}"
        print(f"| {STATE_MIB * scale**2:.0f} MiB | {size} | {figures} |", flush=True)
    print(f"\n| {STATE_MIB:.0f} MiB | ranks | saving, shards | restoring, shards | restore, ms |")
    print("|---|--:|--:|--:|--:|")
    rivals = {
        "torch.distributed.checkpoint": (dcp_saver, restore_with_dcp),
        "traincore": (traincore_saver, restore_with_traincore),
    }
    for size, (name, (saver, restore_with)) in itertools.product((1, 2, 4), rivals.items()):
        with scratch() as folder:
            (saving,) = largest(size, save, saver, folder)
            took, restoring = largest(size, restore, restore_with, folder)
        print(f"| {name} | {size} | {saving:.2f} | {restoring:.2f} | {took:.0f} |", flush=True)
