"""Runs with known curves, for the tests of the commands that compare them."""

import json

from click.testing import CliRunner

import traincore
from traincore._history.lineage import Span
from traincore._history.writer import JournalWriter


def call(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def json_of(command, *arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(call(command, *arguments, "--json").stdout, parse_constant=refuse)


def train(folder, hparams, val_losses):
    """An epoch has two steps. `loss` is 1 over the step, and `val/acc` a tenth of the epoch."""
    with traincore.Run(folder, hparams=hparams, plugins=[]) as run:
        for epoch in run.epochs(len(val_losses)):
            for _ in run.train(range(2)):
                run.log({"tokens": 100 * run.step, "size": 100, "loss": 1 / run.step})
            for _ in run.evaluate([0]):
                run.log({"acc": epoch / 10, "loss": val_losses[epoch]})


def write(folder, rows, *, hparams=None, frame=1000, after=0):
    """Write an attempt of `(step, time, phase, values)`, which keeps `after` earlier records."""
    if not after:
        with traincore.Run(folder, hparams=hparams, plugins=[]):
            pass
    records = [
        traincore.Record(number, step, 0, time, phase, values)
        for number, (step, time, phase, values) in enumerate(rows, after + 1)
    ]
    journal = JournalWriter(folder, 2, [Span(1, after)]) if after else JournalWriter(folder, 1, [])
    for start in range(0, len(records), frame):
        journal.append(records[start : start + frame])
    journal.close()
