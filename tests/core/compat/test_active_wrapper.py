"""This test fails if `DistributedDataParallel` no longer tells which wrapper is running."""

import torch
import torch.distributed as dist

from traincore._compat.ddp import active_wrapper


def test_a_wrapper_is_active_only_in_its_forward_pass(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper, seen = torch.nn.parallel.DistributedDataParallel(bare := torch.nn.Linear(1, 1)), []
        bare.register_forward_pre_hook(lambda *_: seen.append(active_wrapper()))
        for module in (wrapper, bare):
            module(torch.ones(1))
    finally:
        dist.destroy_process_group()
    assert seen == [wrapper, None]
