"""The monitor on models that are split over several ranks."""

import pytest

from support import monitored_ranks as jobs
from support.ranks import results, run_ranks


def test_a_split_model_has_the_norms_of_a_single_process(tmp_path):
    children = run_ranks(4, jobs.every_setup, tmp_path)
    by_rank, expected = results(children), jobs.single_process_norms()
    for name, (recorded, _) in by_rank[0].items():
        assert recorded == pytest.approx(expected, rel=1e-4), name
        assert by_rank[1][name][1] == pytest.approx(expected[:-1], rel=1e-4), name
    assert "traincore:" not in "".join(child.output for child in children)


def test_so_has_every_split_that_is_tested_for_its_resume(tmp_path):
    by_rank = results(run_ranks(4, jobs.every_resumable_split, tmp_path))
    for name, (recorded, _, expected) in by_rank[0].items():
        assert recorded == pytest.approx(expected, rel=1e-4), name
        for found in by_rank:
            assert found[name][1] == pytest.approx(expected[:-1], rel=1e-4), name


def test_shards_that_are_still_all_zeros_are_not_taken_for_copies(tmp_path):
    assert results(run_ranks(2, jobs.untrained_zeros, tmp_path)) == pytest.approx([5, 5])


def test_a_loss_need_be_logged_by_only_one_rank(tmp_path):
    results(children := run_ranks(2, jobs.loss_on_the_last_stage, tmp_path))
    output = "".join(child.output for child in children)
    assert ("watches 'loss'" in output, "watches 'missing'" in output) == (False, True)


def test_nothing_hangs_when_the_ranks_monitors_differ(tmp_path):
    children = run_ranks(4, jobs.odd_uses, tmp_path)
    found = results(children)[0]
    assert found.pop("fsdp2, on rank 0") == [None] * jobs.STEPS
    assert "".join(child.output for child in children).count("Turn the monitor on in every") == 1
    assert found == dict.fromkeys(found, pytest.approx(jobs.single_process_norms(), rel=1e-4))


def test_a_model_may_grow(tmp_path):
    assert results(run_ranks(2, jobs.growing_model, tmp_path))[0] == pytest.approx(
        [2**0.5, 200**0.5]
    )


def test_one_ranks_bad_shard_stops_all_and_is_not_saved(tmp_path):
    assert results(run_ranks(4, jobs.one_poisoned_shard, tmp_path)) == [("stopped", 2)] * 4
    assert [each.name for each in tmp_path.glob("checkpoints/step-*")] == ["step-00000001"]
