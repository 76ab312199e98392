"""The private names of `DistributedDataParallel` that the core relies on."""

from torch.nn.parallel import DistributedDataParallel


def active_wrapper() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is running, if one is."""
    wrapper: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-untyped-call]
    return wrapper
