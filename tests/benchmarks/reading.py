"""Loading a run into pandas from its journal, beside `pandas.read_csv` of its metrics.csv."""

from itertools import islice

import pandas as pd

import traincore
from benchmarks.harness import compare, scratch, seconds
from benchmarks.steps import five
from traincore._history.writer import JournalWriter

RECORDS = 1_000_000


def sometimes_more(step):
    """As with the monitor plugin, the rows are not all alike."""
    return five(step) | {"grad_norm": 1 / (step + 7)} if step % 10 == 0 else five(step)


def log(folder, values):
    hparams = {"lr": 0.1, "seed": 0, "model": "small"}
    with traincore.Run(folder, hparams=hparams, plugins=["csv"], close_timeout=600) as run:
        for _ in run.epochs(RECORDS // 10_000):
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
