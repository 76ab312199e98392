"""The insides of `FullyShardedDataParallel`, whose own `state_dict` gathers the parameters.

It joins the parameters of a unit into one flat tensor, and each rank keeps one range of that. So
a rank holds one range of each parameter's elements, which may be empty.
"""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

WRAPPED = "_fsdp_wrapped_module"
FLAT_PARAMETER = "_flat_param"
_PREFIXES = (f"{WRAPPED}.", "_checkpoint_wrapped_module.", "_orig_mod.")
_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class Slice(NamedTuple):
    """The range of a flattened tensor that one rank holds."""

    start: int
    stop: int
    whole_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    """The shape in which the rank holds it. That may end in padding."""


def plain_name(name: str) -> str:
    """A parameter's name as it was before the model was wrapped."""
    for prefix in _PREFIXES:
        name = name.replace(prefix, "")
    return name


def units_in(module: nn.Module) -> dict[str, nn.Module]:
    """FSDP's wrappers in a model, by their prefixes."""
    if "torch.distributed.fsdp" not in sys.modules or not torch.distributed.is_initialized():
        return {}
    named = module.named_modules(remove_duplicate=False)
    return {f"{name}.".lstrip("."): each for name, each in named if WRAPPED in each._modules}


def is_gathered_view(value: object) -> bool:
    """True for what a layer has in place of a parameter. Its memory is mostly freed."""
    return type(value) is torch.Tensor and hasattr(value._base, "_is_flat_param")


def local_parameters(unit: Any) -> Iterator[tuple[str, torch.Tensor, Slice]]:
    """Each parameter's name in the unit, a view of this rank's elements, and their range."""
    if (handle := unit._handle) is None:
        return
    flat = handle.flat_param
    shard, by_owner = flat.detach(), {}
    parameters = zip(flat._fqns, flat._shapes, flat._param_infos, flat._shard_param_infos)  # noqa: B905
    for name, shape, owner, held in parameters:
        offset, count = held.offset_in_shard or 0, held.numel_in_shard or 0
        view, start = shard[offset : offset + count], held.intra_param_start_idx or 0
        if not handle.uses_sharded_strategy:
            view = view.view(shape)
        found = view, Slice(start, start + count, tuple(shape), tuple(view.shape))
        by_owner[owner.module, owner.param_name] = found
        yield name, *found
    for tied in flat._shared_param_infos:
        name = f"{tied.module_name}.{tied.param_name}".lstrip(".")
        yield name, *by_owner[tied.prim_module, tied.prim_param_name]


def flat_slice(unit: Any) -> Slice | None:
    """The range of the flat tensor, if that is what an optimizer trains."""
    if (handle := unit._handle) is None or handle._use_orig_params:
        return None
    flat = handle.flat_param
    size = flat._unpadded_unsharded_size.numel()
    start = min(size, flat.numel() * handle.rank) if handle.uses_sharded_strategy else 0
    return Slice(start, min(size, start + flat.numel()), (size,), tuple(flat.shape))


def free_gathered(unit: Any) -> None:
    """Drop the whole parameters that an evaluation leaves behind. The next pass would use them."""
    handle = unit._handle
    if handle is not None and hasattr(handle.flat_param, "_full_param_padded"):
        handle.reshard(free_unsharded_flat_param=True)
        handle._prefetched = False


@contextmanager
def without_gathering(units: list[Any]) -> Iterator[None]:
    """Meanwhile, `state_dict` and `load_state_dict` see this rank's tensors as they are."""
    hooks = [(unit, name, getattr(unit, name)) for unit in units for name in _HOOKS]
    for unit, name, _ in hooks:
        setattr(unit, name, OrderedDict())
    try:
        yield
    finally:
        for unit, name, own in hooks:
            setattr(unit, name, own)
