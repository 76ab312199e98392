"""A frozen base of 128 MiB with a small head: the disk and the wait, for each kind of `frozen`."""

from contextlib import ExitStack

import torch
from torch import nn

import traincore
from benchmarks.harness import compare, one_thread, quiet, report, scratch
from benchmarks.snapshots import saver
from support.frozen import disk_use

WIDTH, LAYERS = 2048, 8
BASE_BYTES = LAYERS * WIDTH * WIDTH * 4
KINDS = ("copy", "share", "skip")


def build():
    """The state, and a function that trains it for a step."""
    base = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    model = nn.Sequential(base.requires_grad_(False), head := nn.Linear(WIDTH, 10))
    optimizer = torch.optim.Adam(head.parameters())

    def step():
        model(torch.ones(4, WIDTH)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"model": model, "optimizer": optimizer}, step


def disk(frozen, *, with_base=True):
    state, step = build()
    state |= {} if with_base else {"model": state["model"][1]}
    plugins = {"checkpoint": {"frozen": frozen, "every_steps": 1, "keep_last": 4}}
    with scratch() as folder:
        with quiet(), traincore.Run(folder, state=state, plugins=plugins) as run:
            for _ in run.steps(6):
                step()
        assert len(run.checkpoints()) == 4
        return disk_use(folder / "checkpoints")


def wait():
    options = {f'`frozen="{kind}"`': {"frozen": kind} for kind in KINDS}
    options |= {f"{name}, `overlap=True`": {**o, "overlap": True} for name, o in options.items()}
    state, step = build()
    step()
    with one_thread(), quiet(), ExitStack() as runs:
        saves = {name: runs.enter_context(saver(state, **each)) for name, each in options.items()}
        rivals = {name: lambda _, save=save: save() for name, save in saves.items()}
        compare("a frozen base: training's wait at a save after the first", "ms", rivals)


def main():
    sizes = {"one base": BASE_BYTES, **{f'`frozen="{kind}"`': disk(kind) for kind in KINDS}}
    sizes["only the head and its optimizer in `state`"] = disk("copy", with_base=False)
    in_mib = {name: [size / 2**20] for name, size in sizes.items()}
    report("a frozen base: disk for four checkpoints", "MiB", in_mib)
    wait()
