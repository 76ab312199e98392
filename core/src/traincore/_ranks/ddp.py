"""Finding the `DistributedDataParallel` wrappers of a run's models.

A wrapper is found if it is in the run's state, or if it calls a module that is. One that is not
found costs time only: the ranks then compare checksums of its parameters at each save.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from traincore._compat.ddp import active_wrapper

_finders: "weakref.WeakSet[DDPFinder]" = weakref.WeakSet()


class DDPFinder:
    """Knows which parameters are the same on all ranks, and whether their sums can be repeated."""

    def __init__(self) -> None:
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._searched: set[str] = set()
        self._hooks: dict[int, RemovableHandle] = {}  # by the id of the module
        self._size = 1
        self._warn_inexact: Callable[[str], None] = lambda reason: None

    def search(
        self, state: Mapping[str, Any], size: int, warn_inexact: Callable[[str], None]
    ) -> None:
        """Look at the entries that are new. Call this as each training loop starts."""
        self._size, self._warn_inexact = size, warn_inexact
        if size == 1:
            return
        for name in state.keys() - self._searched:
            self._searched.add(name)
            if isinstance(module := state[name], nn.Module):
                wrappers = [m for m in module.modules() if isinstance(m, DistributedDataParallel)]
                for wrapper in wrappers:
                    self._add(wrapper)
                if not wrappers and id(module) not in self._hooks and _is_trained(module, state):
                    self._hooks[id(module)] = module.register_forward_pre_hook(_on_forward)
                    _finders.add(self)

    def synced_parameters(self) -> set[int]:
        """The ids of the parameters that a wrapper keeps the same on all ranks."""
        return {
            id(parameter)
            for wrapper in self._wrappers
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }

    def close(self) -> None:
        """Remove the hooks of modules that were never called, or only in compiled code."""
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def note_forward(self, module: nn.Module) -> None:
        if (hook := self._hooks.pop(id(module), None)) is not None:
            hook.remove()
            if (wrapper := active_wrapper()) is not None:
                self._add(wrapper)

    def _add(self, wrapper: DistributedDataParallel) -> None:
        self._wrappers.add(wrapper)
        # A sum of two does not depend on the order. With this setting, buckets are never rebuilt.
        if self._size > 2 and (not wrapper.find_unused_parameters or wrapper.static_graph):
            self._warn_inexact(
                "on three or more ranks, DistributedDataParallel sums gradients in another order "
                "in the first step of a process. With find_unused_parameters=True it does not"
            )


def _on_forward(module: nn.Module, inputs: object) -> None:
    """It is no method, so a copy of the module does not copy the finder."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        for finder in list(_finders):
            finder.note_forward(module)


def _is_trained(module: nn.Module, state: Mapping[str, Any]) -> bool:
    """Whether an optimizer in the state updates it. TorchScript modules take no hooks."""
    groups = (group for each in state.values() for group in getattr(each, "param_groups", ()))
    trained = {id(parameter) for group in groups for parameter in group["params"]}
    is_script = isinstance(module, torch.jit.ScriptModule)
    return not is_script and any(id(parameter) in trained for parameter in module.parameters())
