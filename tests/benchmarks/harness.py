"""Timing rivals in turn, so that a drifting machine treats them alike."""

import gc
import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def scratch():
    """A folder on the working directory's disk, since the temporary one may be memory."""
    Path("runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="runs") as folder:
        yield Path(folder).absolute()
    os.sync()  # or the next rival would pay for the deletion


@contextmanager
def quiet():
    """Send standard error, where the console writes, to nowhere."""
    saved = os.dup(2)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def compare(title, unit, rivals, rounds=5):
    """Each rival takes a new folder and returns its figure. Ratios are to the first."""
    figures = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, rival in rivals.items():
            gc.collect()
            with scratch() as folder:
                figures[name].append(rival(folder))
    report(title, unit, {name: values[1:] for name, values in figures.items()})  # less the warm-up


def report(title, unit, figures):
    print(f"\n| {title} | median, {unit} | range | ratio |\n|---|--:|--:|--:|")
    first = statistics.median(next(iter(figures.values())))
    for name, values in figures.items():
        median, spread = statistics.median(values), f"{min(values):.4g} to {max(values):.4g}"
        print(f"| {name} | {median:.4g} | {spread} | {median / first:.4g} |", flush=True)
