"""The commands that steer a run, on one that the Hugging Face Trainer drives."""

import pytest

import traincore
from support.steering import AskedFromOutside, report_at, reported, steps_of
from support.transformers_processes import run_job
from traincore import ConfigError


def test_a_run_that_was_saved_stopped_rewound_and_forked_ends_as_the_stock_trainers(tmp_path):
    def train(folder, *extra):
        child = run_job("train", folder, traincore={"extra_plugins": extra})
        assert (child.code, "traincore:" in child.output) == (0, False), child.output
        return child.result

    stock = run_job("train", tmp_path / "stock", stock=True).result
    train(folder := tmp_path / "run", AskedFromOutside(save=4, stop=8))
    assert (traincore.status(folder).reason, steps_of(folder)) == ("traincore stop", [3, 4, 6, 8])
    assert train(folder) == stock
    report_at(folder, 2)
    with pytest.raises(ConfigError, match="Hugging Face Trainer"):
        traincore.rewind(folder, 4, skip_batches=1)
    traincore.rewind(folder, 4)
    traincore.fork(folder, tmp_path / "fork", 4)
    for each in (folder, tmp_path / "fork"):
        assert train(each) == stock
        assert (traincore.attempts(each)[-1].from_step, len(reported(each))) == (4, 1)
