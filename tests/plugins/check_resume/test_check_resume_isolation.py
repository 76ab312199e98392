"""Nothing of a check reaches the real folder, a mirror, a sink or another store."""

from pathlib import Path

import pytest

import traincore
from support.check_resume import check

OUTSIDE = """
import contextlib, shutil

class Sink:
    def validate(self):
        open("heard", "a").write("validate")

    @traincore.hookimpl
    def write_records(self):
        open("heard", "a").write("records")

class Store:
    @traincore.hookimpl
    def list_checkpoints(self):
        open("heard", "a").write("list")

    @traincore.hookimpl
    def load_checkpoint(self): ...

    @traincore.hookimpl
    def save_checkpoint(self): ...
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_several_runs_leave_no_trace_outside_the_scratch_folder(monkeypatch, scratch):
    with traincore.Run("first", plugins=["checkpoint"]) as run:
        list(run.steps(3))
    before = contents(".")
    monkeypatch.setenv("TRAINCORE_CHECKPOINT__MIRROR", str(Path("mirror").absolute()))
    monkeypatch.setenv("TRAINCORE_PLUGINS", "tensorboard")
    monkeypatch.setenv("TRAINCORE_DISABLE", "check-resume,console")
    script = """
with traincore.Run("first", state=state, resume="never", extra_plugins=[Sink()]) as run:
    train(run, 9)
with traincore.Run(f"second-{time.time()}", state=state, plugins=[Store()], resume="first") as run:
    train(run, 9)
for change in (lambda: open("first/run.json", "w"), lambda: shutil.rmtree("first")):
    with contextlib.suppress(PermissionError):
        change()
torch.save(model.state_dict(), "first/model.pt")
"""
    result = check(OUTSIDE + script, "--steps", 16, "--keep")
    assert result.exit_code == 0, result.output
    Path("train.py").unlink()
    assert contents(".") == before
    assert "in all 32 steps" in result.stdout
    for note in (
        "Sink, tensorboard",
        "Store, tensorboard",
        '"never"',
        "another folder",
        "model.pt",
    ):
        assert note in result.stdout
    first, second = sorted(scratch.glob("*/resumed/*"))
    assert [traincore.load(first).step, traincore.load(second).step] == [16, 32]
    assert [each.get("outcome") for each in traincore.read_run(second).attempts][-1] == "stopped"
    assert traincore.read_run(second).attempts[1]["resume_check"] == "verified"


def test_a_store_that_cannot_be_replaced_runs_only_if_it_is_kept():
    script = """
with traincore.Run("run", state=state, plugins={"checkpoint": False, "mine": Store()}) as run:
    train(run)
"""
    result = check(OUTSIDE + script)
    assert (result.exit_code, Path("heard").exists()) == (2, False)
    assert "--keep-plugin mine" in result.stdout
    check(OUTSIDE + script, "--keep-plugin", "mine")
    assert Path("heard").exists()


def test_without_its_command_the_plugin_refuses_to_run():
    with pytest.raises(traincore.ConfigError, match="works only under its command"):
        traincore.Run("run", extra_plugins=["check-resume"])
    assert not Path("run").exists()
