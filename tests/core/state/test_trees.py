"""Copying a tree of tensors."""

import torch

from traincore._state.trees import copy_tree


def test_tensors_that_are_resolved_on_the_way_keep_their_own_values():
    """Each is copied from a temporary, whose address the next one may get."""
    tree = [torch.full((2**15,), complex(0, index)).conj() for index in range(20)]
    assert [each[0].item() for each in copy_tree(tree)] == [complex(0, -i) for i in range(20)]
