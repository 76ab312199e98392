"""`DistributedDataParallel` around a model whose bare form is in the run's state."""

import pytest

from support.loader_jobs import bare_model_in_state
from support.ranks import results, run_ranks


@pytest.mark.parametrize(("how", "synced"), [("wrapped", 4), ("compiled", 0), ("unwrapped", 0)])
def test_a_resume_is_exact_whether_or_not_a_wrapper_is_found(how, synced, tmp_path):
    children = run_ranks(2, bare_model_in_state, tmp_path, how)
    assert results(children) == [(synced, 0, True)] * 2
    assert "traincore:" not in "".join(child.output for child in children)


def test_the_warning_for_three_ranks_is_given_for_it_too(tmp_path):
    children = run_ranks(3, bare_model_in_state, tmp_path, "wrapped")
    assert "".join(child.output for child in children).count("find_unused_parameters=True") == 1
