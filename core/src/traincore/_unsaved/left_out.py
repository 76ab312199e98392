"""Naming an optimizer or a scheduler that shapes the saved weights, but is not saved itself."""

import gc
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from traincore._compat.training_marks import has_had_scheduler
from traincore._state.members import Members, is_scheduler_of, mappings_in, parameters_of
from traincore._state.optimizers import wrapping_chain
from traincore._state.trees import storage_key, tensors_in
from traincore._types.position import Position
from traincore._unsaved import optimizer_steps
from traincore._unsaved.rate_setters import counts_of, find_rate_setters, has_scheduler_interface
from traincore._utils.messages import WarnOnce

_MOST_SCANS = 3
_PREFIX = "a resume of this run will not be exact: "


@dataclass
class _Seen:
    """What is known of one optimizer."""

    first_rates: list[Any]
    steps: set[int] = field(default_factory=set)
    """Up to two of the run's steps in which it stepped."""
    epochs: set[int] = field(default_factory=set)


class UnsavedState:
    """Collects what steps while it listens, and compares that with what each save holds."""

    def __init__(self, state: Mapping[str, Any], position: Position) -> None:
        self._state = state
        self._position = position
        self._seen: weakref.WeakKeyDictionary[Any, _Seen] = weakref.WeakKeyDictionary()
        self._setters: dict[int, tuple[weakref.ref[Any], dict[str, Any]]] = {}
        """The schedulers that a scan found, each with its counts at that time."""
        self._scans = 0
        self._suspects: weakref.WeakSet[Any] = weakref.WeakSet()
        self._warnings = WarnOnce()

    def listen(self) -> None:
        optimizer_steps.listen(self._note_step)

    def pause(self) -> None:
        optimizer_steps.stop_listening(self._note_step)

    def after_first_step(self) -> None:
        self._scan(list(self._trainers(Members(self._state))))

    def check(self, contents: Mapping[str, Any], *, ends_epoch: bool) -> None:
        """Call at a save, with the entries' captured contents."""
        members = Members(self._state)
        trainers = self._trainers(members)
        # What the script itself has copied into an entry is saved too.
        known = {*members.optimizers, *members.schedulers}
        copies = [value for name, value in contents.items() if name not in known]
        # An optimizer that is made anew for each epoch has nothing to lose at an epoch's end.
        may_be_replaced = ends_epoch and (self._position.epochs_asked or 2) > 1
        unexplained = []
        for optimizer, seen in trainers.items():
            has_moved = _rates(optimizer)[: len(seen.first_rates)] != seen.first_rates
            setters = self._setters_of(optimizer)
            saved = [s for s in members.schedulers.values() if is_scheduler_of(s, optimizer)]
            is_saved = _is_in(optimizer, members) or _is_copied(optimizer, copies)
            is_scheduled = any(not isinstance(each, LambdaLR) for each in saved) or bool(
                saved and has_moved
            )
            if not is_saved and len(seen.steps) > 1 and (_has_state(optimizer) or is_scheduled):
                self._suspects.add(optimizer)
                if not may_be_replaced or len(seen.epochs) > 1:
                    self._warn_of_optimizer(optimizer)
            if may_be_replaced and not is_saved and len(seen.epochs) < 2:
                continue
            for setter, first in setters:
                if id(setter) not in members.ids and _loses_count(setter, first, has_moved, copies):
                    self._warn_of_scheduler(f"a {type(setter).__name__}", optimizer)
                    break
            if has_moved and not saved and not setters:
                unexplained.append(optimizer)
        self._explain(unexplained, copies)

    def _note_step(self, optimizer: torch.optim.Optimizer) -> None:
        if (seen := self._seen.get(optimizer)) is None:
            seen = self._seen[optimizer] = _Seen(_rates(optimizer))
        if len(seen.steps) < 2:
            seen.steps.add(self._position.step)
        seen.epochs.add(self._position.epoch)
        if len(seen.epochs) > 1 and optimizer in self._suspects:
            self._warn_of_optimizer(optimizer)

    def _trainers(self, members: Members) -> dict[Any, _Seen]:
        """The innermost optimizers of the state, and the others that stepped its tensors."""
        for optimizer in members.optimizers.values():
            if isinstance(inner := wrapping_chain(optimizer)[-1], torch.optim.Optimizer):
                self._seen.setdefault(inner, _Seen(_rates(inner)))
        tensors = set(map(id, members.tensors())) if self._seen else set()
        alive = ((each, self._seen.get(each)) for ref in self._seen.keyrefs() if (each := ref()))
        return {
            optimizer: seen
            for optimizer, seen in alive
            if seen and any(id(each) in tensors for each in parameters_of(optimizer))
        }

    def _scan(self, optimizers: list[Any]) -> None:
        if optimizers and self._scans < _MOST_SCANS:
            self._scans += 1
            for setter in find_rate_setters(optimizers):
                self._setters.setdefault(id(setter), (weakref.ref(setter), counts_of(setter)))

    def _setters_of(self, optimizer: Any) -> list[tuple[Any, dict[str, Any]]]:
        found = ((reference(), first) for reference, first in self._setters.values())
        return [(setter, first) for setter, first in found if is_scheduler_of(setter, optimizer)]

    def _explain(self, optimizers: list[Any], copies: list[Any]) -> None:
        """These optimizers' rates have moved, and no scheduler of theirs is known."""
        self._scan(optimizers)
        if any("last_epoch" in each for each in mappings_in(copies)):
            return
        for optimizer in optimizers:
            # After `gc.freeze()`, the mark on the optimizer is all that shows a scheduler.
            is_hidden = gc.get_freeze_count() and not self._setters_of(optimizer)
            if is_hidden and has_had_scheduler(optimizer):
                self._warn_of_scheduler("a scheduler", optimizer)

    def _warn_of_optimizer(self, optimizer: Any) -> None:
        self._warnings.warn(
            f"optimizer {type(optimizer)}",
            f"{_PREFIX}an optimizer ({type(optimizer).__name__}) trains the saved weights, but is "
            'not in state. Add it, as in state={"model": model, "optimizer": optimizer}.',
        )

    def _warn_of_scheduler(self, what: str, optimizer: Any) -> None:
        self._warnings.warn(
            f"scheduler {what}",
            f"{_PREFIX}{what} sets the learning rate of {type(optimizer).__name__}, but is not in "
            'state, so it would start over. Add the scheduler, as in state={..., "scheduler": '
            "scheduler}. One that has no state_dict goes in as traincore.attributes(scheduler).",
        )


def _rates(optimizer: Any) -> list[Any]:
    """Those that are plain numbers. Reading a tensor could wait for its device."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [rate if isinstance(rate, int | float) else None for rate in rates]


def _has_state(optimizer: Any) -> bool:
    """Whether it remembers anything from one step to the next, as plain SGD does not."""
    states = (each for each in optimizer.state.values() if isinstance(each, dict))
    return any(value is not None for state in states for value in state.values())


def _is_in(optimizer: Any, members: Members) -> bool:
    if id(optimizer) in members.ids:
        return True
    saved = members.optimizers.values()
    return any(optimizer.param_groups is each.param_groups for each in saved)


def _is_copied(optimizer: Any, copies: list[Any]) -> bool:
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    for each in mappings_in(copies):
        groups = each.get("param_groups")
        if isinstance(groups, list) and sizes == [len(g.get("params", ())) for g in groups]:
            return True
    first = next(tensors_in(list(optimizer.state.values())), None)
    return first is not None and storage_key(first) in map(storage_key, tensors_in(copies))


def _loses_count(setter: Any, first: Mapping[str, Any], has_moved: bool, copies: list[Any]) -> bool:
    """Whether a scheduler that is in no entry has come further since it was found."""
    counts = {name: value for name, value in counts_of(setter).items() if value != first.get(name)}
    # The kinds that torch defines move sooner or later, but a function may be a constant.
    will_move = isinstance(setter, LRScheduler) and not isinstance(setter, LambdaLR)
    if not counts and not isinstance(setter, LRScheduler) and has_scheduler_interface(setter):
        return has_moved and not first and not _has_equal(copies, setter.state_dict())
    return bool(counts) and (has_moved or will_move) and not _has_equal(copies, counts)


def _has_equal(copies: list[Any], values: Any) -> bool:
    """Whether some mapping in an entry has these keys, as a copy of a `state_dict` does."""
    return any(set(values) <= each.keys() for each in mappings_in(copies))
