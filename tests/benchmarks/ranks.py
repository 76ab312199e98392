"""How the cost of a step and of a checkpoint grows with the number of ranks."""

import statistics
import time

import torch

import traincore
from benchmarks.harness import scratch, seconds
from benchmarks.steps import five
from support.ranks import results, run_ranks

STEPS = 400


def measure(rank, folder):
    """A step sleeps for 5 ms, as if it waited for a device, so that ranks do not vie for cores."""
    torch.set_num_threads(1)
    model, waits = torch.nn.Linear(2048, 2048), []
    plugins = {"csv": {}, "checkpoint": {"every_epochs": None}}
    with traincore.Run(folder, state={"model": model}, plugins=plugins) as run:
        plain = seconds(lambda: [time.sleep(0.005) for _ in range(STEPS)])
        steps = run.train(range(STEPS + 8))
        next(steps)
        cpu = time.process_time()
        logged = seconds(
            lambda: [(time.sleep(0.005), run.log(five(next(steps)))) for _ in range(STEPS)]
        )
        cpu = time.process_time() - cpu
        for _ in range(6):
            run.request_checkpoint(on_all_ranks=True)
            waits.append(seconds(next, steps))
            run.checkpoints()
        list(steps)
    return (logged - plain) / STEPS * 1e6, cpu / STEPS * 1e6, statistics.median(waits[1:]) * 1e3


def main():
    print("\n| ranks | added to a step, µs | rank 0's CPU a step, µs | wait for a checkpoint, ms |")
    print("|--:|--:|--:|--:|")
    for size in (1, 2, 4):
        with scratch() as folder:
            added, cpu, wait = results(run_ranks(size, measure, folder))[0]
        print(f"| {size} | {added:.0f} | {cpu:.0f} | {wait:.1f} |", flush=True)
