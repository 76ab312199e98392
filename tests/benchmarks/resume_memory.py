"""The peak memory of a resume in the middle of an epoch, in multiples of the state's size."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import traincore
from benchmarks.harness import report, scratch
from benchmarks.saving import resident

WIDTH, LAYERS = 2048, 12
STATE_MIB = 3 * LAYERS * WIDTH * WIDTH * 4 / 2**20  # the weights, and Adam's two moments


def start(folder, stop_at):
    """Returns the peak before this start's first step, and after it."""
    torch.optim.Adam(torch.nn.Linear(1, 1).parameters())  # which imports much of torch
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, peaks = resident("VmRSS"), []
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(LAYERS)))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    state, plugins = {"model": model, "optimizer": optimizer}, {"checkpoint": {"background": False}}
    with traincore.Run(folder, state=state, plugins=plugins, max_steps=stop_at) as run:
        for _ in run.epochs(1):
            for batch in run.train(torch.ones(9, 1, WIDTH)):
                peaks.append(resident("VmHWM"))
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                peaks.append(resident("VmHWM"))
    return [(peak - before) / STATE_MIB for peak in peaks[:2]]


def main():
    context = multiprocessing.get_context("spawn")
    with scratch() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        fresh, *resumed = (pool.submit(start, folder, step).result() for step in (1, 2, 3, 4))
    figures = {
        "a new run's first step, with its gradients": fresh[1:],
        "a resume, up to its first step": [before for before, _ in resumed],
        "a resume and its first step": [after for _, after in resumed],
    }
    report(f"{STATE_MIB:.0f} MiB of model and Adam: peak memory", "states", figures)
