"""The manual's page on a sweep: its commands print what it shows, and its conclusions hold."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import traincore
from support.pages import DOCS, code_blocks, run_page

PAGE = "comparing-runs.md"


def commands():
    """Each command, and the output that the page shows for it."""
    text = "".join(block.code for block in code_blocks(PAGE) if block.language == "console")
    return [each.split("\n", 1) for each in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]


def words(output):
    """Less the digits and the curves, which another CPU's rounding may change."""
    output = re.sub(r"│.*│|\(last values\)", "", output)
    return re.sub(r"\d[\d.]*", "0", output).split()


def test_the_sweep_goes_from_training_to_a_table_and_a_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "80")
    Path("docs").symlink_to(DOCS)
    for command, shown in commands():
        done = subprocess.run(f"exec {command}", shell=True, capture_output=True, text=True)
        assert done.returncode == (-signal.SIGKILL if "--kill" in command else 0), done.stderr
        assert words(done.stdout) == words(shown), command
        assert ("(last values)" in shown) == ("(last values)" in done.stdout + done.stderr)

    killed = Path("runs/sweep/lr0.01-seed1")
    assert [attempt.outcome for attempt in traincore.attempts(killed)] == ["killed", "completed"]
    assert list(traincore.dataframe(killed, phases="train").step) == list(range(1, 301))
    assert Image.open("sweep.png").size == Image.open(DOCS / "images/sweep.png").size

    page, table = run_page(PAGE), pd.read_csv("sweep.csv", index_col="lr")
    for part in "mean", "std":
        assert dict(table[f"val/loss:{part}"]) == pytest.approx(dict(page["summary"][part]))
    for row in page["best"].itertuples():
        assert traincore.load(Path("runs/sweep", row.run), which="best").step == row.step
    last = page["frame"].query("step == 300").groupby("hparams.lr")["loss"].mean()
    assert (last.idxmin(), table["val/loss:mean"].idxmin()) == (0.002, 0.01)
    assert table["step:mean"][0.01] < table["step:mean"][0.002] / 2
