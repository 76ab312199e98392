import pytest

import traincore
from traincore import LogError, Run


def numbered(prefix, count):
    return {f"{prefix}{index}": 1 for index in range(count)}


class PerClass:
    """A metric object whose one name makes many."""

    update = reset = lambda self: None

    def compute(self):
        return numbered("class", 10_001)


@pytest.mark.parametrize("length", [1, 2], ids=["at an epoch's end", "in mid-pass"])
def test_the_limit_on_names_holds_across_attempts(length, tmp_path):
    with Run(tmp_path, plugins=["checkpoint"], max_steps=1) as run:
        for _ in run.epochs(2):
            for _ in run.train(range(length)):
                run.log(numbered("old", 9_998) | {"note": traincore.Text("a name too")})
    with Run(tmp_path, plugins=["checkpoint"]) as run:
        for _ in run.epochs(2):
            for _ in run.train(range(length)):
                run.log({"the last": 2, "old7": 2})
                with pytest.raises(LogError, match=r"'one more'.*10,000 names"):
                    run.log({"one more": 1})
    assert run.metrics["train/the last"] == 2


def test_a_resume_refuses_no_name_that_an_unbroken_run_takes(tmp_path):
    for stop in (1, None):
        with Run(tmp_path, plugins=["checkpoint"], max_steps=stop) as run:
            for epoch in run.epochs(2):
                run.log({"recall": PerClass(), f"epoch{epoch}": 1})
                list(run.train([0]))
    assert run.metrics["epoch/epoch1"] == 1


def test_names_that_start_with_their_phase_stay_and_get_one_hint(tmp_path, caplog):
    with Run(tmp_path, plugins=[]) as run:
        for _ in run.train(range(2)):
            run.log({"train/loss": 1, "train/lr": 2})
        for _ in run.evaluate(range(2)):
            run.log({"val/loss": 3})
    assert (run.metrics["train/train/loss"], run.metrics["val/val/loss"]) == (1, 3)
    (hint,) = caplog.messages
    assert "'train/train/loss'" in hint
    assert "Log 'loss'" in hint


def test_the_hint_comes_in_the_phase_that_doubles_the_name(tmp_path, caplog):
    with Run(tmp_path, plugins=[]) as run:
        for _ in run.train(range(2)):
            run.log({"test/size": 1, "training/loss": 1, "train_loss": 1, "train": 1})
        assert not caplog.messages
        for _ in run.evaluate(range(2), "test"):
            run.log({"test/size": 1})
    assert "'test/test/size'" in caplog.text
