"""Every reader works beside a run that saves at every step and keeps one checkpoint."""

import json
import os
import shutil
import tempfile
import threading

import pytest
import safetensors.torch
from click.testing import CliRunner
from torch import nn

import traincore
from support.checkpoints import kept, save_at_every_step
from support.processes import Child, wait_until
from traincore._cli import main
from traincore_checkpoint import _directory, _reading

ROTATIONS = 40


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    with Child(save_at_every_step, folder):
        wait_until(lambda: list(folder.glob("checkpoints/step*")))
        yield folder


def command(*arguments):
    result = CliRunner().invoke(main, ["checkpoints", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def listing(run, _):
    assert kept(run)


def list_command(run, _):
    rows = json.loads(command("list", run, "--json"))
    assert rows[-1]["rank"] == 1
    assert not any("error" in row for row in rows)


def verify_command(run, _):
    assert command("verify", run).startswith("whole")


def export_command(run, scratch):
    said = command("export", run, "--best", "--force", "-o", scratch / "w.safetensors")
    weight = safetensors.torch.load_file(scratch / "w.safetensors")["weight"]
    assert f"step {int(weight.unique())} " in said


def prune_command(run, _):
    assert "Would delete ." not in command("prune", run, "--dry-run")


def load_last(run, _, which="last"):
    loaded = traincore.load(run, which=which)
    assert loaded.state["model"]["weight"].unique() == loaded.step


def load_best(run, _):
    load_last(run, _, "best")


def resume_from(run, scratch):
    state = {"model": nn.Linear(256, 256)}
    folder = tempfile.mkdtemp(dir=scratch)
    with traincore.Run(folder, state=state, plugins=["checkpoint"], resume=run) as resumed:
        assert state["model"].weight.unique() == resumed.step


READERS = [
    listing,
    load_last,
    load_best,
    resume_from,
    list_command,
    verify_command,
    export_command,
    prune_command,
]


@pytest.mark.parametrize("read", READERS)
def test_beside_a_live_run(read, live, tmp_path, caplog):
    until = max(kept(live)) + ROTATIONS
    while max(kept(live)) < until:
        read(live, tmp_path)
    assert not caplog.messages


@pytest.fixture
def rotate(tmp_path):
    """Makes the run in `tmp_path / "run"` take a step, which replaces its only checkpoint."""
    model = nn.Linear(256, 256)
    options = {"every_steps": 1, "keep_last": 1, "monitor": "train/step", "mode": "max"}
    plugins = {"checkpoint": options | {"background": False}}
    with traincore.Run(tmp_path / "run", state={"model": model}, plugins=plugins) as run:
        steps = run.train(range(99))

        def rotate():
            next(steps)
            model.weight.data.fill_(run.step)
            run.log({"step": run.step})

        rotate()
        rotate()
        yield rotate


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("owner", "moment"),
    [(_directory, "read_manifest"), (_reading, "read_manifest"), (_reading, "verify_file")],
    ids=["after listing", "before opening", "after opening"],
)
def test_a_rotation_at_each_moment_of_a_read(
    read, owner, moment, rotate, tmp_path, monkeypatch, caplog
):
    original, pending = getattr(owner, moment), [rotate, rotate]

    def rotate_first(*arguments):
        with lock:
            if pending:
                pending.pop()()
        return original(*arguments)

    lock = threading.Lock()
    monkeypatch.setattr(owner, moment, rotate_first)
    read(tmp_path / "run", tmp_path)
    assert not caplog.messages


def test_what_was_loaded_stays_usable_after_rotation(rotate, tmp_path):
    loaded, model = traincore.load(tmp_path / "run"), nn.Linear(256, 256)
    rotate()
    assert not loaded.path.exists()
    loaded.restore({"model": model})
    assert model.weight.unique() == loaded.state["model"]["weight"].unique() == 1


def test_an_open_checkpoint_survives_deletion_and_leaves_no_descriptor(rotate, tmp_path):
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    copy = shutil.copytree(traincore.load(tmp_path / "run").path, tmp_path / "copy")
    with _reading.OpenCheckpoint(copy) as checkpoint:
        shutil.rmtree(copy)
        checkpoint.verify(checkpoint.manifest.files)
    assert len(os.listdir("/dev/fd")) == before  # noqa: PTH208


def test_files_beyond_the_limit_of_open_ones_are_read_by_path(rotate, tmp_path, monkeypatch):
    monkeypatch.setattr(_reading, "_MAX_OPEN_FILES", 1)
    assert traincore.load(tmp_path / "run").step == 1
