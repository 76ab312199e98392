"""The commands that steer a run, on one that Lightning drives."""

import pytest

import traincore
from support.steering import AskedFromOutside, report_at, reported, steps_of
from traincore import ConfigError


def test_a_run_that_was_saved_stopped_rewound_and_forked_ends_as_the_stock_trainers(jobs, tmp_path):
    def fit(root, *extra):
        plugins = {"plugins": {"checkpoint": {"keep_last": 99}}, "extra_plugins": extra}
        child = jobs.run("fit", root, {"traincore": plugins})
        assert (child.code, child.output) == (0, "")
        return child.result.weights

    stock = jobs.run("fit", tmp_path / "stock", {}, True).result.weights
    fit(tmp_path / "run", AskedFromOutside(save=4, stop=8))
    [folder] = traincore.find_runs(tmp_path / "run").values()
    assert (traincore.status(folder).reason, steps_of(folder)) == ("traincore stop", [4, 7, 8])
    assert fit(tmp_path / "run") == stock
    report_at(folder, 2)
    with pytest.raises(ConfigError, match="Lightning"):
        traincore.rewind(folder, 4, skip_batches=1)
    traincore.rewind(folder, 4)
    traincore.fork(folder, tmp_path / "fork" / folder.relative_to(tmp_path / "run"), 4)
    for root in (tmp_path / "run", tmp_path / "fork"):
        assert fit(root) == stock
        [each] = traincore.find_runs(root).values()
        assert (traincore.attempts(each)[-1].from_step, len(reported(each))) == (4, 1)
