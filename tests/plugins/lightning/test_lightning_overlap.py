"""The checkpoint option `overlap` under Lightning's loop, with a save at every step."""

import pytest


@pytest.mark.slow
def test_every_checkpoint_is_the_same_as_with_a_plain_copy(jobs, tmp_path):
    child = jobs.run("fit_with_overlap", tmp_path)
    assert (child.code, child.output) == (0, ""), child.output
    checkpoints, overlapped = child.result
    assert checkpoints == 14
    assert overlapped > 20 * checkpoints
