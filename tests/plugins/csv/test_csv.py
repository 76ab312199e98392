"""metrics.csv as real runs write it, read by pandas and by the csv module."""

import csv
import math
import signal
import subprocess
import sys
import time
from urllib.parse import unquote

import pandas as pd
import pytest

import traincore


def start(folder, **options):
    return traincore.Run(folder, plugins=["csv"], strict=True, **options)


def cells(folder):
    with (folder / "metrics.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, strict=True))


def unescape(cell):
    return unquote(cell[1:]) if cell.startswith("'") else cell


def wait_for_rows(folder, count):
    deadline = time.monotonic() + 20
    while not (folder / "metrics.csv").exists() or len(cells(folder)) != count + 1:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_row_per_record_with_columns_shared_by_the_phases(tmp_path):
    with start(tmp_path) as run:
        for _ in run.epochs(1):
            for loss in run.train([0.5, 0.25]):
                run.log({"loss": loss})
            for _ in run.evaluate([0]):
                run.log({"acc": 0.75, "loss": 2.0})

    times = [record.time for record in traincore.history(tmp_path)]
    assert (tmp_path / "metrics.csv").read_text() == (
        "step,epoch,time,phase,loss,acc\n"
        "1,0,{},train,0.5,\n"
        "2,0,{},train,0.25,\n"
        "2,0,{},val,2.0,0.75\n"
        "2,0,{},epoch,0.375,\n"
    ).format(*times)


def test_numbers_read_back_exactly(tmp_path):
    floats = [0.1 + 0.2, 1 / 3e5, 5e-324, 1.7976931348623157e308, 1e22, -0.0]
    floats += [math.inf, -math.inf, math.nan]
    with start(tmp_path) as run:
        for value in floats:
            run.log({"x": value, "count": 2**62 + 1})

    table = pd.read_csv(tmp_path / "metrics.csv")
    assert [value.hex() for value in table["x"]] == [value.hex() for value in floats]
    assert set(table["count"]) == {2**62 + 1}
    assert [row[4] for row in cells(tmp_path)[-3:]] == ["inf", "-inf", "nan"]


SPELLINGS = {
    "f1/macro": "f1/macro",
    "top 5 %": "top 5 %",
    "Güte, 損失": '"Güte, 損失"',
    'a "b"': '"a ""b"""',
    "step": "'step",
    "'step": "''step",
    "phase": "'phase",
    "=1+1": "'=1+1",
    " @SUM(A1)": "' @SUM(A1)",
    "-log p": "'-log p",
    "+5%20": "'+5%2520",
    "a;=1+1": "'a%3B=1+1",
    "two\r\nlines": "'two%0D%0Alines",
}


def test_odd_names_stay_text_and_can_be_recovered(tmp_path):
    with start(tmp_path) as run:
        run.log({name: place for place, name in enumerate(SPELLINGS)})

    header, _ = (tmp_path / "metrics.csv").read_text(encoding="utf-8").splitlines()
    assert header == ",".join(["step,epoch,time,phase", *SPELLINGS.values()])
    table = pd.read_csv(tmp_path / "metrics.csv").iloc[:, 4:].rename(columns=unescape)
    assert table.iloc[0].to_dict() == {name: place for place, name in enumerate(SPELLINGS)}


def test_an_evaluations_name_is_escaped_too(tmp_path):
    with start(tmp_path) as run:
        for _ in run.evaluate([0], name='=50%, "b"'):
            run.log({"loss": 1.0})

    assert [unescape(row[3]) for row in cells(tmp_path)] == ["phase", '=50%, "b"']
    assert cells(tmp_path)[1][3].startswith("'")


def test_media_get_no_column(tmp_path):
    with start(tmp_path) as run:
        run.log({"sample": traincore.Text("hello"), "loss": 1.0})
        run.log({"sample": traincore.Text("again")})

    assert [row[3:] for row in cells(tmp_path)] == [["phase", "loss"], ["run", "1.0"], ["run", ""]]


@pytest.mark.slow
def test_it_is_read_and_edited_during_the_run(tmp_path, caplog):
    file = tmp_path / "metrics.csv"
    with start(tmp_path) as run:
        for step in run.train(range(1, 7)):
            if step == 4:
                wait_for_rows(tmp_path, 3)
                assert list(pd.read_csv(file)["a"]) == [1, 2, 3]
                pd.read_csv(file).to_csv(file, sep=";", decimal=",")
            run.log({"a": step} if step < 5 else {"a": step, "b": -step})

    assert [row[4:] for row in cells(tmp_path)[1:7]] == [
        *[[str(step), ""] for step in (1, 2, 3, 4)],
        ["5", "-5"],
        ["6", "-6"],
    ]
    assert list(pd.read_csv(tmp_path / "metrics.edited-1.csv", sep=";")["a"]) == [1, 2, 3]
    assert "kept as metrics.edited-1.csv" in caplog.text


def test_a_run_with_no_checkpoint_starts_a_new_file(tmp_path, caplog):
    for name in ("old", "new"):
        with start(tmp_path) as run:
            for _ in run.train(range(3)):
                run.log({name: 1})

    assert cells(tmp_path)[0][4:] == ["new"]
    assert len(cells(tmp_path)) == 1 + len(traincore.history(tmp_path))
    assert "old" in traincore.history(tmp_path, attempt=1)[0].values
    assert [file.name for file in tmp_path.glob("*.csv")] == ["metrics.csv"]


KILLED_AT_47 = """
import os, signal, sys, time
from pathlib import Path
import traincore

folder, killed = Path(sys.argv[1]), sys.argv[2] == "kill"
plugins = {"csv": {}, "checkpoint": {"every_steps": 20, "background": False}}
with traincore.Run(folder, plugins=plugins, strict=True) as run:
    for epoch in run.epochs(4):
        for _ in run.train(range(25)):
            file = folder / "metrics.csv"
            if killed and run.step == 48:
                while not file.exists() or b"\\n47," not in file.read_bytes():
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)
            run.log({"a": 1 / run.step})
            if run.step >= 30:
                run.log({"b": run.step})
            if killed and run.step > 42:
                run.log({"superseded": 1})
            if run.step > 60:
                run.log({"c": 0.5})
        for _ in run.evaluate(range(2)):
            run.log({"a": epoch})
"""


@pytest.mark.timeout(120)
def test_a_killed_and_resumed_run_ends_with_an_unbroken_runs_file(tmp_path):
    def train(name, fate):
        command = [sys.executable, "-c", KILLED_AT_47, tmp_path / name, fate]
        return subprocess.run(command, capture_output=True, text=True)

    def without_times(name):
        lines = (tmp_path / name / "metrics.csv").read_bytes().split(b"\n")
        return [line.split(b",")[:2] + line.split(b",")[3:] for line in lines]

    assert train("broken", "kill").returncode == -signal.SIGKILL
    assert cells(tmp_path / "broken")[0][4:] == ["a", "b", "superseded"]
    resumed = train("broken", "live")
    assert (resumed.returncode, resumed.stderr) == (0, "")
    assert train("unbroken", "live").returncode == 0

    assert without_times("broken") == without_times("unbroken")
    assert [file.name for file in (tmp_path / "broken").glob("*.csv")] == ["metrics.csv"]
    steps = pd.read_csv(tmp_path / "broken/metrics.csv").query("phase == 'train'")
    assert list(steps["step"]) == list(range(1, 101))
    assert steps[["a", "b", "c"]].count().to_dict() == {"a": 100, "b": 71, "c": 40}
