"""Runs to steer, whose weight tells which batches they took, and kills of the commands."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from click.testing import CliRunner

import traincore
from support import ranks
from support.processes import wait_until
from traincore._cli import main

BATCHES = 5
"""In each epoch of `count`."""


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def count(folder, epochs=4, *, on_step=lambda run: None, extra=(), accumulate=1, **checkpoint):
    """Train on the numbers 0, 1, 2... Returns the batches that the state has taken."""
    taken = {"batches": []}
    plugins = {"csv": {}, "checkpoint": {"every_steps": 2, "keep_last": 99, **checkpoint}}
    options = {"resume": plugins["checkpoint"].pop("resume", "auto"), "strict": True}
    with traincore.Run(
        folder, state={"taken": taken}, plugins=plugins, extra_plugins=extra, **options
    ) as run:
        for epoch in run.epochs(epochs):
            for batch in run.train(
                range(epoch * BATCHES, (epoch + 1) * BATCHES), accumulate=accumulate
            ):
                taken["batches"].append(batch)
                run.log({"batch": batch})
                on_step(run)
    return taken["batches"]


def crash_at(step):
    def on_step(run):
        if run.step == step:
            run.checkpoints()
            raise ZeroDivisionError

    return on_step


def steps_of(folder):
    return [int(each.name.split("-")[1]) for each in sorted(folder.glob("checkpoints/step-*"))]


def reported(folder, name="bench", **options):
    history = traincore.history(folder, **options)
    return [(each.step, dict(each.values)) for each in history if each.phase == name]


def meanwhile(function, *arguments, **options):
    """Call it on another thread, and return a future."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **options)
    pool.shutdown(wait=False)
    return future


def messages(folder, kind):
    return list(folder.glob(f".inbox/[!.]*.{kind}"))


def ask(run, function, kind, **options):
    """Ask from another thread, and hold the step until the run has seen the request."""
    future = meanwhile(function, run.folder, **options)
    wait_until(lambda: run._attempt._outputs.outside._arrived and messages(run.folder, kind))
    return future


class AskedFromOutside:
    """A plugin that has another thread ask for a save and a stop, at these steps."""

    def __init__(self, save, stop):
        self.kinds = {save: "save", stop: "stop"}

    @traincore.hookimpl
    def on_step_end(self, run):
        if kind := self.kinds.get(run.step):
            ask(run, getattr(traincore, kind), kind)


def until_stopped(folder):
    """A run that ends only when it is asked to."""
    state = {"weight": torch.zeros(())}
    with traincore.Run(folder, state=state, plugins=["checkpoint"]) as run:
        for _ in run.steps(10**9):
            state["weight"] += 1
            run.log({"weight": state["weight"]})
            time.sleep(0.005)
    return str(run.outcome), run.step


def killed_at_operation(nth, function, *arguments):
    """Kill the process just before the Nth change that the call makes to a file or a folder."""
    left = nth

    def audit(event, details):
        nonlocal left
        is_write = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write or event in ("os.rename", "os.remove"):
            left -= 1
            if left == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.dont_write_bytecode = True
    sys.addaudithook(audit)
    function(*arguments)


def report_at(folder, step):
    traincore.report(folder, {"score": 0.5}, step=step, name="bench")


def rewind_and_skip(folder, step, batches):
    traincore.rewind(folder, step, skip_batches=batches)


def steered_ranks(rank, root):
    """Steer sharded training, and return the weights of each way to train."""
    job = ranks.Parallel(sharded=True, checkpoint={"every_steps": 4, "keep_last": 99})
    folder, results = root / "run", {}

    def on_rank_zero(function, *arguments, **options):
        if rank == 0:
            function(*arguments, **options)
        torch.distributed.barrier()

    def steer():
        traincore.report(folder, {"score": 1}, step=1, name="bench")
        return traincore.save(folder).step, traincore.stop(folder)

    class Steer:
        @traincore.hookimpl
        def on_step_end(self, run):
            if rank == 0 and run.step == 2:
                results["asked"] = meanwhile(steer)
            time.sleep(0.01)

    ranks.parallel_training(
        rank, folder, replace(job, epochs=10**6, options={"extra_plugins": [Steer()]})
    )
    if rank == 0:
        saved, outcome = results["asked"].result()
        results["asked"] = saved, str(outcome), outcome.step
    on_rank_zero(traincore.rewind, folder, 4)
    results["rewound"] = ranks.parallel_training(rank, folder, job)
    results["plain"] = ranks.parallel_training(rank, None, job)
    on_rank_zero(traincore.rewind, folder, 4, skip_batches=3)
    on_rank_zero(traincore.fork, folder, root / "fork", 4)
    results["skipped"] = ranks.parallel_training(rank, folder, job)
    results["fork"] = ranks.parallel_training(rank, root / "fork", job)
    return results
