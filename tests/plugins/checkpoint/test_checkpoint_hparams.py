"""Hparams that no manifest could hold are refused before any training."""

import pytest

import traincore


def train(folder, hparams):
    with traincore.Run(folder, state={}, hparams=hparams, plugins=["checkpoint"]) as run:
        list(run.train([0]))


def test_hparams_too_large_for_a_manifest_are_refused_on_entering_by_name(tmp_path):
    # Each of these characters takes six bytes in JSON.
    hparams = {"lr": 0.1, "vocabulary": "語" * 2_800_000}
    run = traincore.Run(tmp_path, state={}, hparams=hparams, plugins=["checkpoint"])
    with pytest.raises(traincore.CheckpointError, match=r"largest is 'vocabulary'.*into state"):
        run.__enter__()
    assert not (tmp_path / "run.json").exists()
    train(tmp_path, {"lr": 0.1})


@pytest.mark.slow
def test_hparams_just_under_the_limit_are_saved(tmp_path):
    train(tmp_path, hparams := {"vocabulary": "語" * 2_740_000})
    assert traincore.load(tmp_path).hparams == hparams
