"""Finding the optimizers, schedulers and trained tensors of a state, inside wrappers too."""

import weakref
from collections.abc import Iterator, Mapping
from itertools import islice, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from traincore._state import entries
from traincore._state.first_steps import undoing_first_steps
from traincore._state.objects.layout import Subject
from traincore._state.optimizers import is_optimizer, wrapping_chain
from traincore._state.trees import is_distributed
from traincore._state.views import trainable_in

_MAX_DEPTH = 4
_ITEMS_SEARCHED = 64
_answers: dict[int, bool] = {}  # those of `_saves_no_optimizer`, by the id of a live object


class Members:
    """What some entries are or hold, each under a name such as `trainer.optimizer`.

    An object with a `state_dict` is trusted to save what it holds. The exceptions are a module,
    whose `state_dict` has only tensors, and a scheduler, whose optimizer is not its own state.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.optimizers: dict[str, Any] = {}
        self.schedulers: dict[str, Any] = {}
        """Only the outermost of those that hold each other."""
        self.entry_of: dict[str, str] = {}
        """The entry in which each of these was found."""
        self.ids: set[int] = set()
        """The ids of all objects that are saved with the entries."""
        self._state = state
        self._modules: dict[str, nn.Module] = {}
        level = [(name, name, thing, False) for name, thing in state.items()]
        for _ in range(_MAX_DEPTH):
            level = [inner for each in level for inner in self._visit(*each)]

    def tensors(self) -> list[torch.Tensor]:
        """Like `trained_tensors`, but faster: with no names, with repeats and with non-leaves."""
        found: list[torch.Tensor] = []
        for thing in {**self._state, **self._modules}.values():
            found += trainable_in(thing)
        for optimizer in self.optimizers.values():
            found += parameters_of(optimizer)
        return found

    def holds_gradients(self) -> bool:
        gradients = map(attrgetter("grad"), filter(attrgetter("is_leaf"), self.tensors()))
        return any(map(is_not, gradients, repeat(None)))

    def trained_tensors(self) -> dict[str, torch.Tensor]:
        """Each tensor that can have a gradient, under one name that is the same in each attempt."""
        named = entries.named_tensors({**self._state, **self._modules})
        for name, optimizer in self.optimizers.items():
            named |= {f"{name}[{i}]": each for i, each in enumerate(parameters_of(optimizer))}
        first_names = {id(named[name]): name for name in sorted(named, key=_order, reverse=True)}
        return {name: named[name] for name in first_names.values() if named[name].is_leaf}

    def _visit(
        self, entry: str, name: str, thing: Any, is_in_scheduler: bool
    ) -> list[tuple[str, str, Any, bool]]:
        """Note one object, and return what it holds."""
        if id(thing) in self.ids or (is_in_scheduler and is_optimizer(thing)):
            return []
        self.ids.add(id(thing))
        if isinstance(thing, nn.Module):
            self._modules[name] = thing
            return []
        if is_optimizer(thing) and entries.has_state_dict(thing):
            if not any(thing.param_groups is o.param_groups for o in self.optimizers.values()):
                self.optimizers[name], self.entry_of[name] = thing, entry
        elif not is_in_scheduler and _is_scheduler(thing):
            self.schedulers[name], self.entry_of[name] = thing, entry
            is_in_scheduler = True
        hides_optimizers = not is_optimizer(thing) and _only_wraps_scheduler(thing)
        return [
            (entry, f"{name}.{key}", inner, is_in_scheduler)
            for key, inner in _held_by(thing)
            if not (hides_optimizers and _is_or_lists_optimizer(inner))
        ]


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_scheduler_of(scheduler: Any, optimizer: Any) -> bool:
    chain = set(map(id, wrapping_chain(optimizer)))
    held = filter(is_optimizer, getattr(scheduler, "__dict__", {}).values())
    return any(id(layer) in chain for each in held for layer in wrapping_chain(each))


def _is_scheduler(thing: Any) -> bool:
    """Whether it is one of torch's, or holds an optimizer that it does not save, as those do."""
    if isinstance(thing, LRScheduler):
        return True
    held = getattr(thing, "__dict__", {}).values()
    if not entries.has_state_dict(thing) or not any(map(is_optimizer, held)):
        return False
    return not any(isinstance(each, LRScheduler) for each in held) and _saves_no_optimizer(thing)


def _only_wraps_scheduler(thing: Any) -> bool:
    """True for a wrapper such as Accelerate's, which holds optimizers but saves none."""
    held = getattr(thing, "__dict__", {}).values()
    if not entries.has_state_dict(thing) or not any(isinstance(x, LRScheduler) for x in held):
        return False
    return _saves_no_optimizer(thing)


def _saves_no_optimizer(thing: Any) -> bool:
    if any(isinstance(each, nn.Module) for each in vars(thing).values()):
        return False  # it is a trainer, whose `state_dict` may be slow or call other ranks
    if id(thing) in _answers:
        return _answers[id(thing)]
    with undoing_first_steps():
        contents = entries.capture({type(thing).__name__: thing})
    answer = not any("param_groups" in each for each in mappings_in(contents))
    if is_distributed():  # all ranks ask at the start, but later one may ask alone
        _answers[id(thing)] = answer
        weakref.finalize(thing, _answers.pop, id(thing))
    return answer


def mappings_in(tree: Any, depth: int = 0) -> Iterator[Mapping[Any, Any]]:
    """The mappings near the top of a tree."""
    if isinstance(tree, Mapping):
        yield tree
    if isinstance(tree, Mapping | list | tuple) and depth < _MAX_DEPTH:
        for item in islice(tree.values() if isinstance(tree, Mapping) else tree, _ITEMS_SEARCHED):
            yield from mappings_in(item, depth + 1)


def _is_or_lists_optimizer(thing: Any) -> bool:
    return any(map(is_optimizer, thing[:1] if type(thing) in (list, tuple) else [thing]))


def _held_by(thing: Any) -> list[tuple[Any, Any]]:
    if type(thing) in (list, tuple):
        items: Any = enumerate(thing)
    elif isinstance(thing, Subject):  # inside what `traincore.attributes` returns
        items = [("object", thing.root), *thing.chosen(thing.root, "").items()]
    elif isinstance(thing, dict) and not entries.has_state_dict(thing):
        items = thing.items()
    elif entries.has_state_dict(thing) and not entries.is_loader(thing):
        items = [*(thing.items() if isinstance(thing, dict) else ())]
        items += getattr(thing, "__dict__", {}).items()
        items = [each for each in items if each[0] not in ("state", "param_groups")]
    else:
        return []
    return [each for each in islice(items, _ITEMS_SEARCHED) if _may_hold_state(each[1])]


def _may_hold_state(thing: Any) -> bool:
    return isinstance(thing, dict | list | tuple) or hasattr(thing, "__dict__")


def _order(name: str) -> tuple[bool, str]:
    """A tensor's name in a module comes before its index in an optimizer."""
    return name.endswith("]"), name
