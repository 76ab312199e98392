"""After `resume="restart"` no earlier checkpoint is used again, and none is deleted."""

import shutil

import pytest
from torch import nn

import traincore
from support.checkpoints import as_first_release, kept, mirrored_steps
from support.training import CrashError, files_in
from traincore_checkpoint import _directory

ASIDE = "checkpoints-before-attempt-0002"


def train(folder, steps, resume="auto", value=0.0, **options):
    """Each step adds `value` to the weight. Returns the first step, and the weight at the end."""
    model = nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.weight.zero_()
    plugins = {"checkpoint": {"every_steps": 1, "keep_last": 2, **options}}
    with traincore.Run(
        folder, state={"model": model}, plugins=plugins, resume=resume, max_steps=steps
    ) as run:
        first = run.step + 1
        for _ in run.train(range(99)):
            model.weight += value
    return first, model.weight.item()


def contents(folder):
    return {path.relative_to(folder): data for path, data in files_in(folder).items()}


@pytest.mark.parametrize("is_first_release", [False, True])
def test_all_move_aside_and_their_rules_with_them(is_first_release, tmp_path, caplog):
    train(tmp_path, 5, value=1, keep_every_steps=2)
    if is_first_release:
        as_first_release(tmp_path)
    (tmp_path / "checkpoints/step-00000004/manifest.json").write_text("damaged")
    before = contents(tmp_path / "checkpoints")
    assert train(tmp_path, 3, "restart", value=10) == (1, 30)
    assert train(tmp_path, 6, value=10) == (4, 60)
    assert list(kept(tmp_path)) == [5, 6]
    assert contents(tmp_path / ASIDE) == before
    assert traincore.load(tmp_path / ASIDE / "step-00000005").state["model"]["weight"] == 5
    assert not caplog.messages


@pytest.mark.parametrize("moved", [0, 1])
def test_a_restart_that_dies_while_it_moves_them_is_finished(moved, tmp_path, monkeypatch):
    def move_then_die(*arguments):
        if len(list(tmp_path.glob(f"{ASIDE}/*"))) == moved:
            raise CrashError
        return move(*arguments)

    train(tmp_path, 5, value=1)
    before, move = contents(tmp_path / "checkpoints"), _directory._move_into
    with monkeypatch.context() as patch:
        patch.setattr(_directory, "_move_into", move_then_die)
        with pytest.raises(CrashError):
            train(tmp_path, 3, "restart")
    assert not kept(tmp_path)
    assert train(tmp_path, 5, value=10) == (1, 50)
    assert contents(tmp_path / ASIDE) == before


def test_checkpoints_on_another_disk_stay_there(tmp_path):
    for name in ("run", "disk"):
        (tmp_path / name).mkdir()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "disk")
    train(tmp_path / "run", 2)
    train(tmp_path / "run", 1, "restart")
    assert sorted(path.name for path in (tmp_path / "disk").iterdir()) == [ASIDE, "step-00000001"]


@pytest.mark.parametrize("restart_on", ["a", "an empty disk"])
@pytest.mark.parametrize("steps", [0, 2])
def test_every_machine_follows_and_the_mirror_loses_nothing(steps, restart_on, tmp_path, caplog):
    mirror = tmp_path / "mirror"
    url = f"file://{mirror}"
    train(tmp_path / "a", 5, value=1, mirror=url, keep_every_steps=2)
    shutil.copytree(tmp_path / "a", tmp_path / "behind")
    before = files_in(mirror / "checkpoints")
    assert train(tmp_path / restart_on, steps, "restart", 10, mirror=url) == (1, 10 * steps)
    assert train(tmp_path / "empty", 4, value=10, mirror=url) == (steps + 1, 40)
    assert train(tmp_path / "behind", 7, value=10, mirror=url) == (5, 70)
    assert len(list(tmp_path.glob(f"behind/{ASIDE}/*"))) == 3
    assert mirrored_steps(mirror, "checkpoints-from-attempt-0002") == [6, 7]
    assert files_in(mirror / "checkpoints") == before
    assert ["from step 1" in message for message in caplog.messages] == [True] * (steps == 0)


def test_a_restart_that_the_mirror_missed_downloads_nothing_old(tmp_path):
    url = f"file://{tmp_path}/mirror"
    train(tmp_path / "a", 5, value=1, mirror=url)
    train(tmp_path / "a", 2, "restart", value=10)
    assert train(tmp_path / "a", 3, value=10, mirror=url) == (3, 30)
    assert train(tmp_path / "b", 4, value=10, mirror=url) == (4, 40)


def test_a_restart_holds_when_the_mirror_loses_its_run_file(tmp_path):
    url = f"file://{tmp_path}/mirror"
    train(tmp_path / "a", 5, value=1, mirror=url)
    train(tmp_path / "a", 2, "restart", value=10, mirror=url)
    (tmp_path / "mirror/run.json").unlink()
    assert train(tmp_path / "b", 3, value=10, mirror=url) == (3, 30)
    assert train(tmp_path / "c", 4, value=10, mirror=url) == (4, 40)


def test_a_restart_needs_no_whole_checkpoint_in_the_mirror(tmp_path):
    url = f"file://{tmp_path}/mirror"
    train(tmp_path / "a", 2, mirror=url)
    for file in tmp_path.glob("*/checkpoints/*/model.safetensors"):
        file.write_bytes(b"")
    assert train(tmp_path / "a", 1, "restart", value=10, mirror=url) == (1, 10)
