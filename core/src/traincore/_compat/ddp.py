"""The private names of `DistributedDataParallel` that the core relies on.

Its reducer starts with one bucket of gradients. After a process's first backward pass it rebuilds
the buckets, once, in the order in which rank 0's gradients arrived. On three or more ranks a
gradient's place in its bucket decides the order of its sum, and so its last bits.
"""

from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

Buckets = list[list[int]]
"""The indices of the parameters in each bucket."""

_REDUCER_METHODS = (
    "_push_all_rebuilt_params",
    "_rebuild_buckets",
    "_reset_state",
    "_set_ddp_runtime_logging_sample_rate",
    "_update_process_group",
)
_SETTINGS = ("bucket_cap_bytes", "dtypes", "num_parameter_tensors", "total_parameter_size_bytes")
_AVERAGING_HOOKS = frozenset(
    f"torch.distributed.algorithms.ddp_comm_hooks.{name}"
    for name in ("default_hooks", "powerSGD_hook", "quantization_hooks")
)
_DEFAULT_SAMPLE_RATE = 100


def is_supported(wrapper: Any) -> bool:
    """Whether this torch has the names with which buckets are read and set."""
    has_methods = all(hasattr(wrapper.reducer, name) for name in _REDUCER_METHODS)
    return has_methods and hasattr(wrapper, "_has_rebuilt_buckets")


def averages_gradients(wrapper: Any) -> bool:
    """False if it has yet to sum any, or has a hook that may leave each rank its own."""
    hooks = getattr(wrapper, "_comm_hooks", [(None, None)])
    is_known = all(getattr(hook, "__module__", None) in _AVERAGING_HOOKS for hook, _ in hooks)
    return is_known and any(wrapper.reducer.get_backward_stats())


def rebuilds(wrapper: Any) -> bool:
    return bool(wrapper.static_graph or not wrapper.find_unused_parameters)


def has_rebuilt(wrapper: Any) -> bool:
    return bool(wrapper._has_rebuilt_buckets)


def is_half_way(wrapper: Any) -> bool:
    """A static graph takes two backward passes to learn its order. Whether it has had one."""
    has_begun = getattr(wrapper, "_static_graph_delay_allreduce_enqueued", True)
    return bool(wrapper.static_graph and has_begun and not has_rebuilt(wrapper))


def gradient_views(wrapper: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The parameters whose gradients lie in a bucket, each with its gradient."""
    parameters = wrapper.parameters() if wrapper.gradient_as_bucket_view else ()
    return [(p, p.grad) for p in parameters if p.grad is not None and p.grad._base is not None]


def settings_of(wrapper: Any) -> list[Any]:
    """Buckets are only valid for a wrapper with the same settings."""
    data = wrapper._get_ddp_logging_data()
    return [dist.get_world_size(), rebuilds(wrapper), *map(data.get, _SETTINGS)]


def read_buckets(wrapper: Any) -> Buckets | None:
    """The rebuilt buckets, if any. All its ranks call this, as a due rebuild is done now."""
    if not has_rebuilt(wrapper):
        # It raises if a parameter got no gradient. The next forward pass is the place to say so.
        try:
            wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
        except RuntimeError:
            return None
    if not has_rebuilt(wrapper):
        return None
    key = "rebuilt_per_bucket_param_indices"
    if key not in wrapper._get_ddp_logging_data():  # the logger looks only now and then
        wrapper.reducer._set_ddp_runtime_logging_sample_rate(1)
        wrapper.logger.set_runtime_stats_and_log()
        wrapper.reducer._set_ddp_runtime_logging_sample_rate(_DEFAULT_SAMPLE_RATE)
    text = wrapper._get_ddp_logging_data().get(key)
    return [list(map(int, each.split())) for each in text.split(",")] if text else None


def set_buckets(wrapper: Any, buckets: Buckets) -> None:
    """Rebuild now, into these buckets. All the wrapper's ranks call this.

    A rebuild takes its result from two broadcasts, so these are made to carry the buckets. A
    backward pass in the right order would also do, but would call the script's gradient and
    communication hooks. With `gradient_as_bucket_view`, gradients move into the buckets.
    """
    reducer, group = wrapper.reducer, wrapper.process_group
    messages = [[*chain(*buckets), len(buckets)], list(map(len, buckets))]

    class Replacing(dist.ProcessGroup):
        def broadcast(self, tensors: list[torch.Tensor], options: Any) -> Any:  # type: ignore[override]
            tensors[0].copy_(torch.tensor(messages.pop(0), device="cpu"))
            return group.broadcast(tensors, options)

    replacing = Replacing(group.rank(), group.size())  # type: ignore[call-arg]
    reducer._reset_state()  # the script may have run backward passes already
    reducer._push_all_rebuilt_params()
    reducer._update_process_group(replacing)
    try:
        wrapper._has_rebuilt_buckets = reducer._rebuild_buckets()
    finally:
        reducer._update_process_group(group)


def replaces_dtensor(parameter: torch.Tensor) -> bool:
    """True for the plain parameter that `device_mesh=` puts in the place of a `DTensor`.

    The first forward pass takes it out of its module, and so out of every `state_dict`.
    """
    return hasattr(parameter, "_st_info")
