"""The `DistributedDataParallel` wrappers of a run's models, and their part of a checkpoint."""

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from traincore._compat import ddp as compat
from traincore._state.leaves import leaves
from traincore._state.members import Members
from traincore._state.optimizers import is_optimizer
from traincore._state.row_shards import name_of
from traincore._state.trees import is_plain

_OTHER_ORDER = (
    "on three or more ranks, DistributedDataParallel sums gradients in another order in the first "
    "step of a process, and {}. With find_unused_parameters=True and no static_graph it does not"
)
_OTHER_ROUNDING = (
    "DistributedDataParallel rounds a gradient in another way if it lies in a bucket, and cannot "
    "be made to put it back there. Let zero_grad set gradients to None, or turn off "
    "gradient_as_bucket_view"
)


class DDPFinder:
    """Knows which parameters are the same on all ranks, and how their gradients are summed."""

    def __init__(self) -> None:
        self._wrappers: dict[str, weakref.ref[DistributedDataParallel]] = {}
        """By the name that their first parameter has in the state."""
        self._buckets: weakref.WeakKeyDictionary[DistributedDataParallel, compat.Buckets] = (
            weakref.WeakKeyDictionary()
        )
        self._searched: set[str] = set()
        self._by_address: dict[int, str] = {}
        self._views: list[tuple[torch.Tensor, torch.Tensor]] | None = None

    def note_contents(self, state: Mapping[str, Any], contents: Mapping[str, Any]) -> None:
        """A `state_dict` may save a model that its object does not hold, such as a global.

        Only the memory of the saved tensors then tells which wrapper trains them.
        """
        self._by_address = {
            tensor.data_ptr(): name_of(path)
            for name, thing in state.items()
            if not isinstance(thing, torch.nn.Module) and not is_optimizer(thing)
            for path, tensor, _ in leaves(contents.get(name), (name,))
            if isinstance(tensor, torch.Tensor) and is_plain(tensor)
        }

    def search(self, state: Mapping[str, Any], *, is_final: bool) -> None:
        """Call this as each training loop starts. `is_final` says that batches come next."""
        if state.keys() <= self._searched and len(self._live()) == len(self._wrappers):
            return
        self._searched = set(state) if is_final else set()
        found = _wrappers_of(state, self._by_address)
        self._wrappers = {key: weakref.ref(each) for key, each in found.items()}

    def synced_parameters(self) -> set[int]:
        """The ids of the parameters that a wrapper keeps the same on all ranks."""
        return {
            id(parameter)
            for wrapper in self._live().values()
            if wrapper.process_group.size() == torch.distributed.get_world_size()
            and compat.averages_gradients(wrapper)
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }

    def state_dict(self) -> dict[str, Any]:
        """Every rank calls this at a save."""
        return {key: self._capture(wrapper) for key, wrapper in self._live().items()}

    def restore(
        self, state: Mapping[str, Any], saved: Mapping[str, Any], warn: Callable[[str], None]
    ) -> None:
        """Call this after each roll-back at the checkpoint's position. Every rank has a first."""
        if self._views is not None:
            for parameter, view in self._views:
                if parameter.grad is not None:
                    parameter.grad = view.copy_(parameter.grad)
            return
        self._views = []
        if saved.keys() - self._live().keys():  # the script has made them in repeated code
            self._searched.clear()
            self.search(state, is_final=False)
        live = self._live()
        for key, wrapper in live.items():
            own, size = saved.get(key, {}), wrapper.process_group.size()
            wrapper.require_forward_param_sync = own.get("syncs_buffers", True)
            if (problem := self._restore_buckets(wrapper, own)) and size > 2:
                warn(_OTHER_ORDER.format(problem))
            self._views += (views := compat.gradient_views(wrapper))
            if own.get("has_views") and not views and size.bit_count() > 1:
                warn(_OTHER_ROUNDING)
        if any(saved[key]["buckets"] and saved[key]["ranks"] > 2 for key in saved.keys() - live):
            warn(_OTHER_ORDER.format("the wrapper that was saved does not exist yet"))

    def _live(self) -> dict[str, DistributedDataParallel]:
        return {key: each for key, ref in self._wrappers.items() if (each := ref()) is not None}

    def _capture(self, wrapper: DistributedDataParallel) -> dict[str, Any]:
        saved: dict[str, Any] = {
            "ranks": wrapper.process_group.size(),
            # A forward pass without gradients makes the next one keep each rank's own buffers.
            "syncs_buffers": wrapper.require_forward_param_sync,
            "has_views": bool(compat.gradient_views(wrapper)),
            "buckets": None,
        }
        if compat.is_supported(wrapper):
            saved["buckets"] = buckets = self._read_buckets(wrapper)
            is_lost = compat.is_half_way(wrapper) or (compat.has_rebuilt(wrapper) and not buckets)
            saved["settings"] = None if is_lost else compat.settings_of(wrapper)
        return saved

    def _read_buckets(self, wrapper: DistributedDataParallel) -> compat.Buckets | None:
        if wrapper not in self._buckets and (buckets := compat.read_buckets(wrapper)):
            self._buckets[wrapper] = buckets
        return self._buckets.get(wrapper)

    def _restore_buckets(
        self, wrapper: DistributedDataParallel, saved: Mapping[str, Any]
    ) -> str | None:
        """Returns why the buckets are not as they were, if they may not be."""
        if not compat.rebuilds(wrapper):
            return None
        if not compat.is_supported(wrapper):
            return "this version of torch gives no way to set the order"
        if not saved.get("settings"):
            return "the checkpoint does not hold the order"
        if saved["settings"] != compat.settings_of(wrapper):
            return "its parameters or settings have changed"
        if saved["buckets"]:
            with nullcontext() if saved["has_views"] else _without_gradients(wrapper):
                compat.set_buckets(wrapper, saved["buckets"])
            self._buckets[wrapper] = saved["buckets"]
        return None


@contextmanager
def _without_gradients(module: torch.nn.Module) -> Iterator[None]:
    held = [(each, each.grad) for each in module.parameters()]
    module.zero_grad()
    yield
    for parameter, gradient in held:
        parameter.grad = gradient


def _wrappers_of(
    state: Mapping[str, Any], by_address: Mapping[int, str]
) -> dict[str, DistributedDataParallel]:
    """The wrappers that train tensors of the state, in an order that is the same on all ranks."""
    if not (tensors := Members(state).trained_tensors()) and not by_address:
        return {}
    names = {id(tensor): name for name, tensor in tensors.items()}
    with _unfrozen(None if by_address else names.keys()):
        found = _by_first_name(names, by_address)
        if any(len(wrappers) > 1 for wrappers in found.values()):
            del found
            gc.collect()  # a wrapper that the script has replaced may be garbage in a cycle
            found = _by_first_name(names, by_address)
    return {key: found[key][0] for key in sorted(found) if len(found[key]) == 1}


def _by_first_name(
    names: Mapping[int, str], by_address: Mapping[int, str]
) -> dict[str, list[DistributedDataParallel]]:
    """Asks the collector, since a model does not know its wrapper and compiled code hides it."""
    classes = [DistributedDataParallel]
    for each in classes:
        classes += each.__subclasses__()
    found: dict[str, list[DistributedDataParallel]] = {}
    for thing in gc.get_referrers(*classes):
        if type(thing) in classes and "reducer" in vars(thing):
            own = [names[id(each)] for each in thing.parameters() if id(each) in names]
            addresses = (each.data_ptr() for each in thing.parameters() if is_plain(each))
            if own := own or [by_address[each] for each in addresses if each in by_address]:
                found.setdefault(min(own), []).append(thing)
    return found


@contextmanager
def _unfrozen(ids: Set[int] | None) -> Iterator[None]:
    """Lift a `gc.freeze` that hides any of these objects from the collector, or for None any."""
    hides_them = gc.get_freeze_count() and (ids is None or ids - set(map(id, gc.get_objects())))
    if hides_them:
        gc.unfreeze()
    try:
        yield
    finally:
        if hides_them:
            gc.freeze()
