"""Pins, reports, rewinds and forks of a run that has a mirror."""

import shutil

import pytest

import traincore
from support.steering import count, report_at, reported, steps_of
from support.training import files_in
from traincore import ConfigError
from traincore_checkpoint import pin, unpin


@pytest.fixture
def start(tmp_path):
    def on_machine(name, *arguments, **options):
        return count(tmp_path / name, *arguments, mirror=f"file://{tmp_path}/mirror", **options)

    return on_machine


def test_a_pin_holds_in_the_mirror_and_on_the_next_machine(start, tmp_path):
    def on_step(run):
        if run.step == 3:
            pin(run.folder, run.checkpoints()[-1].step)

    start("a", 1, on_step=on_step, keep_last=1)
    pin(tmp_path / "a", 5)
    start("b", 2, keep_last=1)
    assert steps_of(tmp_path / "b") == steps_of(tmp_path / "mirror") == [2, 5, 10]
    assert unpin(tmp_path / "b", 2)
    start("b", 3, keep_last=1)
    assert steps_of(tmp_path / "b") == steps_of(tmp_path / "mirror") == [5, 15]


def test_a_rewind_and_a_report_reach_every_machine_and_delete_nothing(start, tmp_path, caplog):
    start("a", 2)
    shutil.copytree(tmp_path / "a", tmp_path / "behind")
    before = files_in(tmp_path / "mirror/checkpoints")
    report_at(tmp_path / "a", 3)
    traincore.rewind(tmp_path / "a", 4, skip_batches=2)
    expected = [0, 1, 2, 3, *range(6, 20)]
    assert start("b", 3) == expected[:13]
    assert start("behind", 4) == expected
    assert [step for step, _ in reported(tmp_path / "behind")] == [3]
    assert traincore.load(tmp_path / "behind", step=4).state["taken"]["batches"] == expected[:4]
    assert files_in(tmp_path / "mirror/checkpoints") == before
    assert (tmp_path / "mirror/checkpoints-after-rewind-0002/step-00000006").is_dir()
    assert not caplog.messages


def test_a_rewind_that_the_mirror_missed_is_not_undone_by_it(start, tmp_path, caplog):
    start("a", 2)
    mirror = tmp_path / "mirror"
    mirror.rename(tmp_path / "away")
    mirror.touch()
    traincore.rewind(tmp_path / "a", 4, skip_batches=1)
    assert ["does not have this change yet" in each for each in caplog.messages] == [True]
    mirror.unlink()
    (tmp_path / "away").rename(mirror)
    assert start("a", 2) == start("b", 2) == [0, 1, 2, 3, 5, 6, 7, 8, 9]


def test_neither_a_copy_nor_a_fork_changes_the_originals_mirror(start, tmp_path):
    start("a", 1)
    before = files_in(tmp_path / "mirror")
    traincore.rewind(shutil.copytree(tmp_path / "a", tmp_path / "copy"), 2)
    traincore.fork(tmp_path / "a", tmp_path / "fork", 2)
    with pytest.raises(ConfigError, match="holds another run"):
        start("fork", 1)
    assert files_in(tmp_path / "mirror") == before
    for name in ("fork", "elsewhere"):
        assert count(tmp_path / name, 1, mirror=f"file://{tmp_path}/own") == list(range(5))
    assert traincore.read_run(tmp_path / "elsewhere").parent["step"] == 2
