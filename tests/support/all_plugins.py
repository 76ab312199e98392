"""A script that names no dashboard: the environment turns them on.

It makes two attempts at a run. The first is a forked process, which spares an import of torch.
"""

import os
import signal
import sys
from pathlib import Path

import torch

import traincore
from support import training

JOB = training.Job(
    plugins={
        "console": {},
        "csv": {},
        "checkpoint": {"every_steps": 5, "monitor": "val/loss"},
        "early-stopping": {"monitor": "val/loss", "patience": 9},
        "monitor": {},
    },
    options={"hparams": {"optimizer": {"lr": 0.02}}, "strict": True},
)
PICTURE = torch.arange(5 * 6 * 3, dtype=torch.uint8).reshape(5, 6, 3)
KILL_AT = 13


def wait_to_be_killed(run):
    """Leaves time for the sinks to show the steps that the resume will supersede."""
    run.checkpoints()
    print("ready", flush=True)
    sys.stdin.readline()
    os.kill(os.getpid(), signal.SIGKILL)


def trap(place, run):
    if place == "batch" and run.step == KILL_AT and not run.resumed:
        wait_to_be_killed(run)
    if place == "evaluation" and run.epoch == 2 and run.batch == 0:
        run.log({"picture": traincore.Image(PICTURE)})


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if os.fork():
        os.wait()
        print(traincore.read_run(folder).status, flush=True)
    torch.save(training.train(folder, JOB, trap), folder.with_suffix(".pt"))
