"""`traincore runs` and `traincore plot` beside a run that starts, logs, rotates and resumes."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import traincore
from support.live_writer import STEPS_PER_ATTEMPT, write_until
from support.processes import Child, wait_until
from traincore_console._curves import figure
from traincore_console._plot import plot
from traincore_console._runs import runs


def call(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def listed(folder):
    [row] = json.loads(call(runs, folder, "--json").stdout)
    return row


@pytest.fixture
def plotted(tmp_path, monkeypatch):
    """Runs `plot`, and returns the steps and values that it hands to Matplotlib."""
    drawn = []
    monkeypatch.setattr(figure, "draw", lambda picture, _: drawn.append(picture) or b"")

    def plotted(folder):
        call(plot, folder, "-o", tmp_path / "curves.svg")
        return [list(axis) for axis in drawn.pop().panels[0].curves[folder.name].raw]

    return plotted


def test_both_commands_read_a_live_run_whole(tmp_path, plotted, caplog):
    folder, stop, steps = tmp_path / "sweep" / "run", tmp_path / "stop", [0]
    with Child(write_until, folder, stop) as writer:
        wait_until((folder / "run.json").exists)
        while steps[-1] < 8 * STEPS_PER_ATTEMPT:
            row = listed(folder.parent)
            assert row["status"] in ("running", "completed", "stopped")
            assert row["step"] >= steps[-1]
            steps.append(row["step"])
            if row["step"]:
                assert row["metrics"]["train/loss"] == row["step"]
                xs, ys = plotted(folder)
                assert xs == ys == list(range(1, len(xs) + 1))
        stop.touch()
        assert writer.wait().code == 0, writer.output
    assert not caplog.messages
    assert not writer.output, "The readers disturbed the run."


def test_both_commands_work_after_each_rename_of_a_start_and_a_resume(
    tmp_path, plotted, monkeypatch, caplog
):
    """A start takes too little time for the test above to be sure to see each of its stages."""
    folder, rename, seen = tmp_path / "run", Path.replace, set()
    (stop := tmp_path / "stop").touch()

    def rename_and_read(partial, path):
        rename(partial, path)
        if path.name == "run.json" or path.suffix == ".journal":
            row = listed(folder)
            seen.add((path.name, row["status"], row["step"]))
            if row["step"]:
                assert plotted(folder)[0] == list(range(1, row["step"] + 1))
            else:
                with pytest.raises(traincore.ConfigError, match="no number has been logged yet"):
                    plotted(folder)

    monkeypatch.setattr(Path, "replace", rename_and_read)
    for _ in range(2):
        write_until(folder, stop)
    assert {
        ("run.json", "running", 0),
        ("attempt-0001.journal", "running", 0),
        ("run.json", "running", STEPS_PER_ATTEMPT),
        ("attempt-0002.journal", "running", STEPS_PER_ATTEMPT),
    } <= seen
    assert not caplog.messages
