from pathlib import Path

import pytest

import traincore
from support.steering import command, count, steps_of
from traincore import CheckpointError, ConfigError
from traincore_checkpoint import pin, unpin
from traincore_checkpoint._directory import CheckpointDirectory


def test_neither_rotation_nor_prune_removes_one_that_was_pinned_beside_the_run(tmp_path):
    def on_step(run):
        if run.step == 3:
            run.checkpoints()
            said = command("checkpoints", "pin", tmp_path, "--step", 2).stdout
            assert said == f"Pinned {tmp_path}/checkpoints/step-00000002.\n"

    count(tmp_path, 2, on_step=on_step, keep_last=1, max_bytes=1)
    count(tmp_path, 3, keep_last=1)
    assert (
        "Nothing" in command("checkpoints", "prune", tmp_path, "--max-bytes", 1, "--dry-run").stdout
    )
    command("checkpoints", "prune", tmp_path, "--keep-last", 1, "--drop-earlier")
    assert steps_of(tmp_path) == [2, 15]
    assert "pinned" in command("checkpoints", "list", tmp_path).stdout
    assert traincore.load(tmp_path, step=2).state["taken"] == {"batches": [0, 1]}

    assert "Unpinned step 2" in command("checkpoints", "unpin", tmp_path, "--step", 2).stdout
    assert (unpin(tmp_path, 2), steps_of(tmp_path)) == (False, [2, 15])
    count(tmp_path, 4, keep_last=1)
    assert steps_of(tmp_path) == [20]


def test_a_step_with_no_checkpoint_is_refused_with_those_that_there_are(tmp_path):
    count(tmp_path, 1)
    for function in (pin, unpin, lambda folder, step: traincore.load(folder, step=step)):
        with pytest.raises(ConfigError, match=r"at step 3\. The steps are 2, 4, 5\."):
            function(tmp_path, 3)
    with pytest.raises(ConfigError, match="not both"):
        traincore.load(tmp_path, which="best", step=2)
    with pytest.raises(ConfigError, match="of step 2, not 4"):
        traincore.load(pin(tmp_path, 2).path, step=4)


def test_a_pin_that_comes_as_the_deletion_begins_holds(tmp_path, monkeypatch):
    rename = Path.rename

    def pin_first(path, target):
        if target.name == ".step-00000002.deleted":
            assert "pinned" in pin(tmp_path, 2).kept_for
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", pin_first)
    count(tmp_path, 1, keep_last=1)
    assert steps_of(tmp_path) == [2, 5]
    # The same, with a kill before the rename was undone.
    rename(tmp_path / "checkpoints/step-00000002", tmp_path / "checkpoints/.step-00000002.deleted")
    count(tmp_path, 2, keep_last=1)
    assert steps_of(tmp_path) == [2, 10]


def test_a_pin_that_comes_too_late_says_so(tmp_path, monkeypatch):
    count(tmp_path, 1)
    touch, directory = Path.touch, CheckpointDirectory(tmp_path)
    monkeypatch.setattr(
        Path, "touch", lambda path: directory.delete(directory.manifests()[0]) and touch(path)
    )
    monkeypatch.setattr("traincore_checkpoint._pins._TIME_TO_UNDO", 0)
    with pytest.raises(CheckpointError, match="just rotated"):
        pin(tmp_path, 2)
