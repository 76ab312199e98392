"""Saving and restoring a model under FSDP2 and its Adam, beside `torch.distributed.checkpoint`.

Each figure is that of the slowest or largest rank. Each rival has processes of its own. A wait ends
when all ranks have gone on, because the next step begins with a collective.
"""

import ctypes
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import traincore
from benchmarks.harness import scratch, seconds
from benchmarks.saving import resident
from support.ranks import results, run_ranks

WIDTH, LAYERS, SAVES = 1024, 40, 8
STATE_MIB = 3 * LAYERS * WIDTH * WIDTH * 4 / 2**20  # the weights, and Adam's two moments
PLUGINS = {"checkpoint": {"every_epochs": None, "keep_last": 1}}


def build():
    torch.set_num_threads(1)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layers = [fully_shard(nn.Linear(WIDTH, WIDTH, False), mesh=mesh) for _ in range(LAYERS)]
    model = fully_shard(nn.Sequential(*layers), mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), foreach=False)


def build_trained():
    model, optimizer = build()
    model(torch.ones(1, WIDTH)).sum().backward()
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


def save_with_traincore(rank, folder):
    model, optimizer = build_trained()
    state, waits, before = {"model": model, "optimizer": optimizer}, [], reset_peak()
    with traincore.Run(folder, state=state, plugins=PLUGINS) as run:
        next(steps := run.train(range(SAVES + 1)))
        for _ in range(SAVES):
            run.request_checkpoint(on_all_ranks=True)
            dist.barrier()
            waits.append(seconds(next, steps) + seconds(dist.barrier))
            run.checkpoints()
        peak = resident("VmHWM")
        list(steps)
    return statistics.median(waits[1:]) * 1e3, in_shards(peak - before)


def save_with_dcp(rank, folder):
    model, optimizer = build_trained()
    waits, before = [], reset_peak()
    for _ in range(SAVES):
        dist.barrier()
        start = time.perf_counter()
        state = {"model": model.state_dict(), "optimizer": get_state_dict(model, optimizer)[1]}
        saved = dcp.async_save(state, checkpoint_id=folder)
        dist.barrier()
        waits.append(time.perf_counter() - start)
        saved.result()
    return statistics.median(waits[1:]) * 1e3, in_shards(resident("VmHWM") - before)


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


def measure(size, save, restore_with):
    with scratch() as folder:
        saves = results(run_ranks(size, save, folder))
        restores = results(run_ranks(size, restore, restore_with, folder))
    return [max(column) for rows in (saves, restores) for column in zip(*rows, strict=True)]


def main():
    columns = ["wait for a save, ms", "its memory, shards", "restore, ms", "its memory, shards"]
    print(f"\n| {STATE_MIB:.0f} MiB under FSDP2 | ranks | {' | '.join(columns)} | wait, ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for size in (1, 2, 4):
        rows = {
            "torch.distributed.checkpoint": measure(size, save_with_dcp, restore_with_dcp),
            "traincore": measure(size, save_with_traincore, restore_with_traincore),
        }
        for name, (wait, memory, took, restore_memory) in rows.items():
            ratio = wait / rows["torch.distributed.checkpoint"][0]
            figures = f"{wait:.0f} | {memory:.2f} | {took:.0f} | {restore_memory:.2f} | {ratio:.2f}"
            print(f"| {name} | {size} | {figures} |", flush=True)
