"""Keeping the ranks of one run in step, over torch.distributed."""
