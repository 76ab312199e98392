"""What the run needs to know of `DistributedDataParallel`, which need not be in its state."""

from torch.nn.parallel import DistributedDataParallel

from traincore._data.inspection import live_instances


def synced_parameters() -> set[int]:
    """The ids of the parameters that it keeps the same on all ranks."""
    return {
        id(parameter)
        for wrapper in live_instances(DistributedDataParallel)
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }


def obstacle_in_ddp(size: int) -> str | None:
    # A sum of two does not depend on the order, and with this setting buckets are never rebuilt.
    wrappers = live_instances(DistributedDataParallel) if size > 2 else []
    if any(not each.find_unused_parameters or each.static_graph for each in wrappers):
        return (
            "on three or more ranks, DistributedDataParallel sums gradients in another order in "
            "the first step of a process. With find_unused_parameters=True it does not"
        )
    return None
