"""These fail when torch changes a private part that the plugin relies on."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

from support.checkpoints import dtensor_facts
from support.ranks import results, run_ranks
from traincore_checkpoint import _compat


def test_a_dtensor_is_recognised_and_gives_its_live_shard():
    assert results(run_ranks(2, dtensor_facts)) == [(True, [0, 1], True), (True, [2, 3], True)]
    plain = torch.ones(1)
    assert not _compat.is_dtensor(plain)
    assert _compat.local_tensor(plain) is plain


def test_placements_survive_their_description():
    strided = _compat.make_placement(1, 2)
    assert strided not in (Shard(1), _compat.make_placement(1, 4))
    descriptions = [_compat.describe_placement(each) for each in (Replicate(), Shard(1), strided)]
    assert descriptions == [[None, None], [1, None], [1, 2]]
    assert [_compat.make_placement(*each) for each in descriptions] == [
        Replicate(),
        Shard(1),
        strided,
    ]


def test_an_uncoalesced_tensor_gives_its_parts_as_they_are():
    tensor = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], [2], check_invariants=True)
    assert [part.tolist() for part in _compat.coo_parts(tensor)] == [[[1, 0, 1]], [1, 2, 3]]


@pytest.mark.gpu
def test_memory_is_pinned_in_place():
    buffer = torch.zeros(1 << 20, dtype=torch.uint8)
    assert _compat.pin_memory(buffer, torch.device("cuda"))
    assert buffer.is_pinned()
    _compat.unpin_memory(buffer, torch.device("cuda"))
    assert not buffer.is_pinned()


@pytest.mark.gpu
def test_a_refusal_to_pin_leaves_no_error_for_the_next_kernel():
    buffer, device = torch.zeros(1 << 20, dtype=torch.uint8), torch.device("cuda")
    assert _compat.pin_memory(buffer, device)
    assert not _compat.pin_memory(buffer, device)  # it is pinned already
    assert torch.ones(2, device=device).sum() == 2
    _compat.unpin_memory(buffer, device)
