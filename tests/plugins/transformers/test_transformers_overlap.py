"""The checkpoint option `overlap` under the Trainer's loop, with a save at every step."""

from support.transformers_processes import run_job


def test_every_checkpoint_is_the_same_as_with_a_plain_copy(tmp_path):
    child = run_job("train_with_overlap", tmp_path)
    assert child.code == 0, child.output
    assert "traincore:" not in child.output
    checkpoints, overlapped = child.result
    assert checkpoints == 10
    assert overlapped > 20 * checkpoints
