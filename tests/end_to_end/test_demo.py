"""`make demo`. Each of its three trainings is a real command, in a process of its own."""

import re

import pytest

from support.examples import run_example


def test_the_demo_learns_and_keeps_the_promise(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as ended:
        run_example("kill_and_resume.py")
    out, err = capfd.readouterr()
    assert ended.value.code == 0, out + err
    assert "Weights: the same, bit for bit" in out
    assert "the same 705 rows" in out
    assert re.search(r"Resuming .* at step \d+.*\n  from .*step-\d+", err)
    assert float(re.findall(r"accuracy: ([\d.]+)%", out)[-1]) > 95
    assert "runs/digits/metrics.csv" in out.splitlines()[-1]
