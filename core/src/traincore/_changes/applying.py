"""Putting changed settings in force in an optimizer and its schedulers, after their restore.

The schedulers are stepped from the start to where they are, once with the old settings and once
with the new. What differs between the two results is merged into the saved state. The rates are
then those of a run that had the new settings all along, times whatever else has scaled them.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from traincore._changes import settings
from traincore._changes.merging import is_equal, merge, plain, with_value
from traincore._changes.settings import CODE, GROUPS
from traincore._state import entries
from traincore._state.trees import copy_tree
from traincore._types.errors import ConfigError
from traincore._utils.messages import describe

Settings = dict[str, Any]


@dataclass(eq=False)
class Versions:
    """The settings of one optimizer or scheduler."""

    thing: Any
    old: Settings
    """As the script made them when they were last put in force."""
    new: Settings
    """As the script has made them now."""
    saved: Settings
    """As the checkpoint had them, with what the run has done to them."""


def apply(optimizer: Versions | None, schedulers: Sequence[Versions]) -> None:
    """The result does not depend on earlier calls, so it can be repeated as entries are added."""
    replayed = [each for each in schedulers if optimizer and _steps_taken(each)]
    for each in schedulers:
        if each not in replayed:
            _set_scheduler(each.thing, merge(each.old, each.new, each.saved))
    if optimizer is None:
        return
    if replayed:
        _apply_by_replay(optimizer, replayed)
    else:
        merged = merge(optimizer.old, optimizer.new, optimizer.saved)
        settings.set_groups(optimizer.thing, _after_warm_up(optimizer, merged))


def _apply_by_replay(optimizer: Versions, schedulers: Sequence[Versions]) -> None:
    everything = [optimizer, *schedulers]
    try:
        new = _replay(everything, [each.new for each in everything])
        if all(is_equal(each.old.get(CODE), each.new[CODE]) for each in schedulers):
            old = _replay(everything, [each.old for each in everything])
        else:  # the old code is gone, so the saved state stands for its result
            old = [each.saved for each in everything]
    except Exception as error:
        kinds = ", ".join(type(each.thing).__name__ for each in schedulers)
        raise ConfigError(
            f'on_change="apply" cannot step the new {kinds} to where the run is: '
            f"{describe(error)}. "
            'Make the schedule at least as long as what has run, or use resume="restart".'
        ) from error
    merged = [merge(*each) for each in zip(old, new, (v.saved for v in everything), strict=True)]
    settings.set_groups(optimizer.thing, merged[0])
    for each, state in zip(schedulers, merged[1:], strict=True):
        _set_scheduler(each.thing, state)


def _replay(everything: Sequence[Versions], starts: Sequence[Settings]) -> list[Settings]:
    """The settings that these starts lead to. The first is the optimizer's."""
    optimizer, schedulers = everything[0].thing, everything[1:]
    groups = list(optimizer.param_groups)
    counts = [_steps_taken(each) for each in schedulers]
    contents = [copy_tree(entries.contents_of(each.thing)) for each in schedulers]
    del optimizer.param_groups[len(starts[0][GROUPS]) :]  # those that the run has added
    try:
        settings.set_groups(optimizer, starts[0])
        for each, start in zip(schedulers, starts[1:], strict=True):
            _set_scheduler(each.thing, start)
        longest = max(counts)
        for step in range(longest):  # one may step after each batch, and another after each epoch
            for each, count in zip(schedulers, counts, strict=True):
                if (step + 1) * count // longest > step * count // longest:
                    each.thing.step()
        reached = [settings.of_scheduler(each.thing) for each in schedulers]
        return [settings.of_groups(optimizer.param_groups), *reached]
    finally:
        optimizer.param_groups[:] = groups
        settings.set_groups(optimizer, everything[0].saved)
        for each, before in zip(schedulers, contents, strict=True):
            settings.load_contents(each.thing, before)


def _steps_taken(scheduler: Versions) -> int:
    """0 also for a scheduler that cannot be replayed, such as one that steps on a metric."""
    if not isinstance(scheduler.thing, LRScheduler):
        return 0
    arguments = inspect.signature(scheduler.thing.step).parameters.values()
    if any(
        each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in arguments
    ):
        return 0
    return max(_last_epoch(scheduler.saved) - _last_epoch(scheduler.new), 0)


def _last_epoch(state: Mapping[str, Any]) -> int:
    if "last_epoch" not in state and state.get("_schedulers"):  # a ChainedScheduler
        return _last_epoch(state["_schedulers"][0])
    return int(state.get("last_epoch") or 0)


def _set_scheduler(scheduler: Any, state: Settings) -> None:
    """Load the plain values, and leave the others as they are."""
    contents = entries.contents_of(scheduler)
    settings.load_contents(scheduler, merge(plain(contents), state, contents))


def _after_warm_up(optimizer: Versions, merged: Settings) -> Settings:
    """Scale a rate whose first value says nothing, as in a warm-up, by the groups' base rates."""
    pairs = zip(optimizer.old[GROUPS], optimizer.new[GROUPS], strict=True)
    for index, (old, new) in enumerate(pairs):
        before, now, rate = (
            old.get("initial_lr"),
            new.get("initial_lr"),
            merged[GROUPS][index].get("lr"),
        )
        if before and now and before != now and old["lr"] == new["lr"] != rate:
            merged = with_value(merged, (GROUPS, index, "lr"), rate * (now / before))
    return merged
