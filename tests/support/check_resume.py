"""Running `traincore check-resume` in this process, on scripts that the fork server starts."""

import runpy
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from click.testing import CliRunner

from support.processes import Child
from traincore_check_resume._command import process_tree
from traincore_check_resume._command.cli import check_resume

# What each script of the tests begins with. An epoch has 12 batches.
SETUP = """
import itertools, os, random, time, torch, traincore
from torch.utils.data import DataLoader
traincore.seed(0)
loader = DataLoader(torch.randn(48, 3), 4, shuffle=True)
model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
state = {"model": model, "optimizer": optimizer}

def update(run, x):
    loss = (model(x) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log({"loss": loss})
    return loss.item()

def train(run, epochs=3):
    for epoch in run.epochs(epochs):
        for x in run.train(loader):
            update(run, x)
        for x in run.evaluate(loader):
            run.log({"loss": model(x).mean()})
"""


def write_script(body, setup=SETUP):
    Path("train.py").write_text(setup + textwrap.dedent(body))
    return "train.py"


def check(body, *flags, setup=SETUP):
    """Check a script in the current folder. The result has `exit_code`, `stdout` and `stderr`."""
    forking = SimpleNamespace(**vars(subprocess) | {"Popen": _Forked})
    with patch.object(process_tree, "subprocess", forking):
        arguments = [*map(str, flags), "--", "python", write_script(body, setup)]
        return CliRunner().invoke(check_resume, arguments, catch_exceptions=False)


def variables_in(report):
    """The first column of the report's table."""
    table = report.partition("\n  variable ")[2].split("\n")[1:]
    rows = table[: next(index for index, row in enumerate(table) if not row.startswith("  "))]
    return [row.strip().split("   ")[0] for row in rows]


class _Forked:
    """Stands in for `Popen(["python", FILE])`. It is a real process, with torch imported."""

    def __init__(self, command, *, env, stdout, **_):
        with patch.dict("os.environ", env, clear=True):
            self._child = Child(_run, command[1], stdout.name)
        self.pid = self._child.pid

    def poll(self):
        return self._child._process.exitcode

    def wait(self):
        self._child.__exit__()


def _run(script, output):
    sys.stdout = sys.stderr = Path(output).open("a", buffering=1)  # noqa: SIM115
    sys.argv, sys.path[0] = [script], str(Path.cwd())
    runpy.run_path(str(Path(script).absolute()), run_name="__main__")
