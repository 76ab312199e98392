"""`DistributedDataParallel` resumes with the buckets that it had."""

import pytest

from support import ddp_jobs
from support.loader_jobs import bare_model_in_state
from support.ranks import results, run_ranks


@pytest.mark.parametrize(("how", "synced"), [("wrapped", 4), ("compiled", 4), ("unwrapped", 0)])
def test_only_parameters_that_a_wrapper_trains_count_as_synced(how, synced, tmp_path):
    children = run_ranks(2, bare_model_in_state, tmp_path, how)
    assert results(children) == [(synced, 0, True)] * 2
    assert "traincore:" not in "".join(child.output for child in children)


@pytest.mark.parametrize("part", range(4))
def test_every_setup_resumes_exactly_on_three_ranks(part, tmp_path):
    names = list(ddp_jobs.SETUPS)[part::4]
    expected = dict.fromkeys(names, (True, []))
    assert results(run_ranks(3, ddp_jobs.resume_each, tmp_path, names)) == [expected] * 3


def test_a_resume_that_cannot_restore_the_buckets_says_so_once(tmp_path):
    found = results(run_ranks(3, ddp_jobs.inexact_resumes, tmp_path))[0]
    for name, reason in [
        ("static", "the checkpoint does not hold the order"),
        ("other buckets", "settings have changed"),
        ("views", "turn off gradient_as_bucket_view"),
        ("other torch", "this version of torch"),
    ]:
        is_exact, [warning] = found[name]
        assert not is_exact
        assert reason in warning
    assert "find_unused_parameters=True" in found["other torch"][1][0]
