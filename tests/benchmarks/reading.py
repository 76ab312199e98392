"""Reading a long run: into pandas, beside `pandas.read_csv`, and with `runs` and `plot`."""

import re
import subprocess
import sys
import time
from itertools import islice

import pandas as pd

import traincore
from benchmarks.harness import compare, scratch, seconds
from benchmarks.steps import five
from traincore._history.writer import JournalWriter

RECORDS = 1_000_000
# A child's `ru_maxrss` starts at its parent's, so the child reports its own peak.
CLI_WITH_STATUS = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read()))
runpy.run_module("traincore", run_name="__main__")
"""


def sometimes_more(step):
    """As with the monitor plugin, the rows are not all alike."""
    return five(step) | {"grad_norm": 1 / (step + 7)} if step % 10 == 0 else five(step)


def log(folder, values, records=RECORDS):
    hparams = {"lr": 0.1, "seed": 0, "model": "small"}
    with traincore.Run(folder, hparams=hparams, plugins=["csv"], close_timeout=600) as run:
        for _ in run.epochs(records // 10_000):
            for _ in run.train(range(9_998)):
                run.log(values(run.step))
            for _ in run.evaluate([0]):
                run.log({"loss": 1 / run.step})


def reframe(folder, size):
    """A frame holds a second of training. Write the journal as a slower run would have."""
    records = iter(traincore.history(folder))
    journal = JournalWriter(folder, 1, [])
    while batch := list(islice(records, size)):
        journal.append(batch)
    journal.close()


def measure(title, folder):
    assert len(traincore.dataframe(folder)) == len(pd.read_csv(folder / "metrics.csv")) == RECORDS
    rivals = {
        "`pandas.read_csv`": lambda _: seconds(pd.read_csv, folder / "metrics.csv"),
        "`traincore.dataframe`": lambda _: seconds(traincore.dataframe, folder),
    }
    compare(f"{RECORDS:,} records {title}", "s", rivals)


def measure_commands(records):
    print(f"\n| {records:,} records | seconds | peak memory, MiB |\n|---|--:|--:|")
    with scratch() as folder:
        log(folder, five, records)
        for command in "runs . -m val/loss", "plot .", "plot . -o all.png":
            arguments = [sys.executable, "-c", CLI_WITH_STATUS, *command.split()]
            start = time.perf_counter()
            done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=True)
            taken = time.perf_counter() - start
            peak = int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1]) / 1024
            print(f"| `traincore {command}` | {taken:.2g} | {peak:.0f} |", flush=True)


def main():
    with scratch() as folder:
        log(folder, five)
        measure("of five scalars", folder)
    with scratch() as folder:
        log(folder, sometimes_more)
        measure("with a sixth every ten steps", folder)
        for rate in 100, 10:
            reframe(folder, rate)
            measure(f"of those, logged at {rate} a second", folder)
    measure_commands(2 * RECORDS)
