"""The same work at the usual size and at ten times it, each in a process of its own."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import traincore
from benchmarks.harness import quiet, scratch, seconds
from benchmarks.saving import resident
from benchmarks.steps import five

PLUGINS = ["console", "csv", "tensorboard", "checkpoint"]


def log_steps(folder, epochs):
    with traincore.Run(folder, plugins=PLUGINS, strict=True, close_timeout=600) as run:
        for _ in run.epochs(epochs):
            for step in run.train(range(10_000)):
                run.log(five(step))


def steps(folder, count):
    return seconds(log_steps, folder, count // 10_000)


def resume(folder, count):
    log_steps(folder, count // 10_000)
    return seconds(log_steps, folder, count // 10_000)


def names(folder, count):
    def log():
        with traincore.Run(folder, plugins=PLUGINS, strict=True) as run:
            for step in run.train(range(100 * count)):
                run.log({"loss": 0.5, f"metric {step // 100}": 1 / (step + 3)})

    return seconds(log)


def checkpoints(folder, count):
    def save():
        state, plugins = {"model": torch.nn.Linear(9, 9)}, {"checkpoint": {"keep_every_steps": 1}}
        with traincore.Run(folder, state=state, plugins=plugins) as run:
            list(run.train(range(count)))

    return seconds(save)


def save_with_names(folder, count):
    values = {f"metric {index}": 1 / (index + 3) for index in range(2000)}
    state, plugins = {"model": torch.nn.Linear(9, 9)}, {"checkpoint": {"keep_every_steps": 1}}
    with traincore.Run(folder, state=state, plugins=plugins) as run:
        entered = time.perf_counter()
        for _ in run.train(range(count)):
            run.log(values)
    return entered


def checkpoints_with_names(folder, count):
    return seconds(save_with_names, folder, count)


def entering_with_names(folder, count):
    save_with_names(folder, count)
    start = time.perf_counter()
    return save_with_names(folder, count) - start


CASES = {
    "{:,} steps of five scalars": (steps, 100_000),
    "resuming and closing after {:,} steps": (resume, 100_000),
    "{:,} names, a new one every 100 steps": (names, 100),
    "{:,} checkpoints, all kept": (checkpoints, 100),
    "{:,} checkpoints of 2,000 names, all kept": (checkpoints_with_names, 100),
    "entering a resume after those {:,}": (entering_with_names, 100),
}


def measure(case, count):
    with scratch() as folder, quiet():
        return case(folder, count), resident("VmHWM")


def main():
    print("\n| work | seconds | peak memory, MiB |\n|---|--:|--:|")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for title, (case, usual) in CASES.items():
            for count in (usual, 10 * usual):
                taken, memory = pool.submit(measure, case, count).result()
                print(f"| {title.format(count)} | {taken:.3g} | {memory:.0f} |", flush=True)
