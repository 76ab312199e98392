"""The recipe in docs/fabric.md, killed and resumed."""

import signal

import pytest

import traincore


@pytest.mark.parametrize("size", [1, 2])
def test_the_recipe_resumes_to_the_weights_that_it_gives_without_traincore(size, jobs, tmp_path):
    def start(name, kill_after=None):
        (tmp_path / name).mkdir(exist_ok=True)
        arguments = tmp_path / name, size, kill_after, name == "plain"
        if size == 1:
            return [jobs.run("run_fabric_recipe", 0, *arguments)]
        return jobs.run_ranks(size, "run_fabric_recipe", *arguments)

    def history_of(name):
        records = traincore.history(tmp_path / name / "runs/fabric")
        return [(it.step, it.phase, it.values) for it in records]

    plain, _ = start("plain"), start("unbroken")
    steps_per_epoch = {1: 7, 2: 4}[size]
    for step in (steps_per_epoch + 1, 2 * steps_per_epoch, 3 * steps_per_epoch + 3):
        first, *_ = start("killed", step)
        assert first.code == -signal.SIGKILL, first.output
        assert "exact" not in first.output
    for child, expected in zip(start("killed"), plain, strict=True):
        assert (child.code, child.result) == (0, expected.result), child.output
        assert "traincore:" not in child.output
    assert history_of("killed") == history_of("unbroken")

    checkpoint = tmp_path / "killed/runs/fabric"
    child = jobs.run("load_without_fabric", checkpoint)
    assert (child.result, child.output) == (plain[0].result, "")
