"""What one start kept for good stays through starts with other options, until it is pruned."""

import pytest
import torch
from click.testing import CliRunner

import traincore
from support.checkpoints import as_first_release, kept, mirrored_steps
from traincore._cli import main

LOSSES = [4, 2, 3, 5, 6, 7, 1, 8, 9]
ACCURACIES = [1, 2, 9, 3, 4, 5, 6, 7, 8]
BY_LOSS = {"monitor": "val/loss"}


def train(folder, epochs, **options):
    """One step an epoch. Returns the steps of the checkpoints that are left."""
    state = {"model": torch.nn.Linear(1, 1)}
    plugins = {"checkpoint": {"keep_last": 1, **options}}
    with traincore.Run(folder, state=state, plugins=plugins) as run:
        for epoch in run.epochs(epochs):
            list(run.train("a"))
            for _ in run.evaluate("a"):
                run.log({"loss": LOSSES[epoch], "accuracy": ACCURACIES[epoch]})
    return list(kept(folder))


def command(*arguments):
    result = CliRunner().invoke(main, ["checkpoints", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("is_first_release", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "left"),
    [
        ({"keep_every_steps": 2}, {}, [2, 4, 9]),
        ({"keep_every_steps": 2}, {"keep_every_steps": 7, "max_bytes": 1}, [2, 4, 7, 9]),
        (BY_LOSS, {"max_bytes": 1}, [2, 9]),
        (BY_LOSS, {**BY_LOSS, "mode": "max"}, [2, 9]),
        (BY_LOSS, {"monitor": "val/accuracy", "mode": "max"}, [2, 9]),
        (BY_LOSS, {**BY_LOSS, "keep_best": 0}, [2, 9]),
        ({**BY_LOSS, "keep_best": 2}, BY_LOSS, [2, 3, 7, 9]),
        (BY_LOSS, {**BY_LOSS, "keep_last": 2, "keep_every_steps": 8}, [7, 8, 9]),
        (
            {"monitor": "val/loss", "mode": "max"},
            {**BY_LOSS, "mode": "max", "keep_best": 2},
            [8, 9],
        ),
        ({"keep_last": 4, "keep_epochs": 4}, {}, [9]),
    ],
)
def test_a_second_start(first, second, left, is_first_release, tmp_path):
    train(tmp_path, 4, **first)
    if is_first_release:
        as_first_release(tmp_path)
    train(tmp_path, 6, **second)
    assert train(tmp_path, 9, **second) == left


def test_a_rule_outlives_every_checkpoint_that_was_saved_under_it(tmp_path):
    train(tmp_path, 4, keep_last=4, **BY_LOSS)
    assert train(tmp_path, 5, monitor="val/accuracy", mode="max", keep_every_steps=4) == [
        2,
        3,
        4,
        5,
    ]
    train(tmp_path, 6)
    train(tmp_path, 9)
    assert kept(tmp_path) == {
        2: ("earlier best",),
        3: ("best",),
        4: ("milestone",),
        9: ("newest", "last"),
    }


def test_the_best_is_found_after_a_start_without_monitor_and_beaten_once_it_is_back(tmp_path):
    train(tmp_path / "run", 3, **BY_LOSS)
    train(tmp_path / "run", 5)
    assert traincore.load(tmp_path / "run", which="best").step == 2
    assert "step 2 " in command("export", tmp_path / "run", "--best", "-o", tmp_path / "w.pt")
    assert " best " in command("list", tmp_path / "run").splitlines()[1]
    assert train(tmp_path / "run", 9, **BY_LOSS) == [7, 9]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ([], [2, 3, 5, 6]),
        (["--max-bytes", 1], [2, 3, 5, 6]),
        (["--drop-earlier"], [5, 6]),
        (["--keep-best", 0], [3, 5, 6]),
        (["--keep-every-steps", 5], [2, 5, 6]),
        (["--keep-every-steps", 0], [2, 6]),
    ],
)
def test_prune_deletes_them_only_when_told_to(flags, left, tmp_path):
    train(tmp_path, 4, keep_every_steps=3, **BY_LOSS)
    assert train(tmp_path, 6, keep_every_steps=5) == [2, 3, 5, 6]
    command("prune", tmp_path, *flags)
    assert list(kept(tmp_path)) == left


@pytest.mark.parametrize("is_first_release", [False, True])
def test_the_mirror_keeps_them_through_a_start_on_another_machine(is_first_release, tmp_path):
    mirror = tmp_path / "mirror"
    train(tmp_path / "a", 4, mirror=f"file://{mirror}", keep_every_steps=3, **BY_LOSS)
    if is_first_release:
        as_first_release(mirror)
    for machine, epochs in (("b", 6), ("c", 9)):
        train(tmp_path / machine, epochs, mirror=f"file://{mirror}")
    assert mirrored_steps(mirror) == [2, 3, 9]
    assert traincore.load(tmp_path / "c", which="best").step == 2
