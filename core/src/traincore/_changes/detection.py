"""The settings that the script has changed since a checkpoint, and which of them are in force.

A checkpoint records each optimizer's and scheduler's settings as the script made them. A resume
compares those with the ones that it makes now, so nothing that the run itself did counts.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from traincore._changes import settings
from traincore._changes.applying import Settings, Versions, apply
from traincore._changes.merging import (
    Path,
    differences,
    is_equal,
    is_number,
    is_rate,
    merge,
    plain,
    value_at,
    with_value,
)
from traincore._changes.settings import CODE, GROUPS
from traincore._state import entries
from traincore._state.members import Members, is_scheduler_of
from traincore._types.errors import StateError

HparamChanges = Mapping[str, tuple[Any, Any]]
"""The old and the new value of each changed hparam, by its flattened name."""

_FIXED = ("amsgrad", "centered")  # the saved state lacks what these would need

# A notebook passes the same objects to its next run. They are then not as the script made them.
_as_last_run_left: weakref.WeakKeyDictionary[Any, Settings] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Change:
    """One setting that the script makes with another value than before."""

    name: str
    path: Path
    old: Any
    new: Any
    is_in_force: bool = False

    def __str__(self) -> str:
        steps = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path)
        return f"{self.name}{''.join(steps)}: {self.old!r} -> {self.new!r}"

    def explains(self, hparam: str, old: Any, new: Any) -> bool:
        """Whether it is what that change of an hparam did."""
        for _, before, now in differences(old, new):
            if (before, now) == (self.old, self.new):
                return True
            values = before, now, self.old, self.new
            is_scaled = is_rate(hparam.rpartition(".")[2]) and any(map(is_rate, self.path))
            if is_scaled and all(map(is_number, values)):  # as by the batch size
                return math.isclose(before * self.new, now * self.old)
        return False


class SettingChanges:
    """Follows the settings of one attempt's entries, from before their restore."""

    def __init__(
        self, record: Mapping[str, Settings] | None, hparams: HparamChanges, *, applies: bool
    ) -> None:
        """`record` is the checkpoint's. It is empty in a new run, and None if it has none."""
        self.changes: list[Change] = []
        self._has_record = record is not None
        self._record = dict(record or {})
        self._hparams = hparams
        self._applies = applies
        self._optimizers: dict[str, Versions] = {}
        self._schedulers: dict[str, Versions] = {}
        self._entry_of: dict[str, str] = {}

    def record(self) -> dict[str, Settings]:
        """What a checkpoint keeps. A value that is not in force stays as it was recorded."""
        record = dict(self._record)
        for name, versions in (self._optimizers | self._schedulers).items():
            record[name] = versions.new
            for each in self.changes:
                if each.name == name and not each.is_in_force:
                    record[name] = with_value(record[name], each.path, each.old)
        return record

    def follow(self, state: Mapping[str, Any], restore: Callable[[], object]) -> set[str]:
        """Read these entries as they were made, have them restored, and compare.

        Returns the names of the entries that new settings were applied to.
        """
        members = Members(state)
        self._entry_of |= members.entry_of
        made_groups = {
            name: (_first_parameters(each), settings.of_groups(each.param_groups)[GROUPS])
            for name, each in members.optimizers.items()
        }
        made = {name: settings.of_scheduler(each) for name, each in members.schedulers.items()}
        is_used = {name: bool(getattr(o, "state", None)) for name, o in members.optimizers.items()}
        others = self._read_others(state, members)
        for scheduler in members.schedulers.values():
            self._note_options_added_by(scheduler)
        restore()
        for name, thing in members.optimizers.items():
            new = {GROUPS: _in_live_order(thing, *made_groups[name])}
            saved = settings.of_groups(thing.param_groups)
            self._optimizers[name] = self._compare(name, thing, new, saved, is_used[name])
        for name, thing in members.schedulers.items():
            saved = settings.of_scheduler(thing)
            is_restored = bool(saved.get("last_epoch"))
            self._schedulers[name] = self._compare(name, thing, made[name], saved, is_restored)
        applied = {name for name in others if self._compare_other(name, state[name], others[name])}
        return applied | (self._apply(set(members.entry_of)) if self._applies else set())

    def find_set_by_script(self) -> None:
        """Note the new values that the script has put in force itself, as by `group["lr"] = lr`."""
        for change in self.changes:
            if change.is_in_force or (optimizer := self._optimizers.get(change.name)) is None:
                continue
            saved = value_at(optimizer.saved, change.path)
            now = value_at(settings.of_groups(optimizer.thing.param_groups), change.path)
            if self._schedulers_of(optimizer) and any(map(is_rate, change.path)):
                continue
            change.is_in_force = now == change.new and now != saved
            values = now, saved, change.old, change.new
            if all(is_number(each) and each > 0 for each in values):  # as from a formula of its own
                jump, ratio = math.log(now / saved), math.log(change.new / change.old)
                change.is_in_force |= abs(jump - ratio) < abs(jump)

    def close(self) -> None:
        for versions in self._optimizers.values():
            with suppress(TypeError):  # it cannot be hashed
                _as_last_run_left[versions.thing] = settings.of_groups(versions.thing.param_groups)
        for versions in self._schedulers.values():
            with suppress(Exception):  # its `state_dict` may be what has ended the run
                _as_last_run_left[versions.thing] = settings.of_scheduler(versions.thing)
        self._optimizers, self._schedulers = {}, {}

    def _compare(
        self, name: str, thing: Any, new: Settings, saved: Settings, is_used: bool
    ) -> Versions:
        if self._has_record and name not in self._record:
            return Versions(thing, new, new, saved)
        old = self._record.get(name) or self._guess_old(thing, new, saved)
        if GROUPS in new:
            old, new = _comparable_groups(old, new)
        if (left := _left_by_last_run(thing)) is not None:
            new = merge(left, new, old)
        elif is_used and is_equal(_without_code(new), saved):  # the script has loaded it itself
            new = old
        found = (each for each in differences(old, new) if not settings.is_progress(each[0]))
        self.changes += [Change(name, *each, is_in_force=each[0][0] == CODE) for each in found]
        return Versions(thing, old, new, saved)

    def _guess_old(self, thing: Any, new: Settings, saved: Settings) -> Settings:
        """With no record, only a saved value that no run changes, or an hparam, shows a change."""
        old = new
        is_torchs = isinstance(thing, LRScheduler) and type(thing).__module__.startswith("torch.")
        for path, was, now in differences(saved, new):
            is_constant = is_torchs or path[-1] in ("initial_lr", "max_lr", "min_lr")
            if not settings.is_progress(path) and (
                is_constant or (was, now) in self._hparams.values()
            ):
                old = with_value(old, path, was)
        for index, (group, before) in enumerate(
            zip(new.get(GROUPS, ()), old.get(GROUPS, ()), strict=True)
        ):
            rates = [
                was
                for name, (was, now) in self._hparams.items()
                if now == group.get("lr") and is_rate(name.rpartition(".")[2])
            ]
            if group.get("initial_lr") and group["initial_lr"] != before["initial_lr"]:
                rates = [before["initial_lr"] * (group["lr"] / group["initial_lr"])]
            if rates and is_number(rates[0]):
                old = with_value(old, (GROUPS, index, "lr"), rates[0])
        return old

    def _note_options_added_by(self, scheduler: Any) -> None:
        """A scheduler that is made after its optimizer has joined the run adds to its groups."""
        for name, optimizer in self._optimizers.items():
            if not is_scheduler_of(scheduler, optimizer.thing):
                continue
            live = settings.of_groups(optimizer.thing.param_groups)[GROUPS]
            groups = [now | made for now, made in zip(live, optimizer.new[GROUPS], strict=False)]
            recorded = self._record.get(name, optimizer.saved)[GROUPS]
            olds = [was | made for was, made in zip(recorded, optimizer.old[GROUPS], strict=False)]
            optimizer.old, optimizer.new = {GROUPS: olds}, {GROUPS: groups}

    def _schedulers_of(self, optimizer: Versions) -> list[Versions]:
        return [s for s in self._schedulers.values() if is_scheduler_of(s.thing, optimizer.thing)]

    def _apply(self, new_names: set[str]) -> set[str]:
        everything, applied = self._optimizers | self._schedulers, set()
        changed = {each.name for each in self.changes}
        for optimizer, schedulers in self._units():
            names = {name for name, each in everything.items() if each in (optimizer, *schedulers)}
            if names.isdisjoint(new_names) or names.isdisjoint(changed):
                continue
            for change in self.changes:
                if change.name in names:
                    change.is_in_force = change.path[-1] not in _FIXED
                    if not change.is_in_force:
                        versions = everything[change.name]
                        versions.new = with_value(versions.new, change.path, change.old)
            apply(optimizer, schedulers)
            applied |= {self._entry_of[name] for name in names}
        return applied

    def _units(self) -> Iterator[tuple[Versions | None, list[Versions]]]:
        """Each optimizer with its schedulers, and then the schedulers that have none in state."""
        units = [(each, self._schedulers_of(each)) for each in self._optimizers.values()]
        yield from units
        taken = [each for _, schedulers in units for each in schedulers]
        yield from ((None, [each]) for each in self._schedulers.values() if each not in taken)

    def _read_others(self, state: Mapping[str, Any], members: Members) -> dict[str, Any]:
        """The other entries' plain values. They may be clocks, so only an hparam shows a change."""
        skipped = {*members.optimizers, *members.schedulers}
        made = {}
        for name, thing in state.items() if self._hparams else ():
            if (
                name not in skipped
                and not isinstance(thing, nn.Module)
                and not entries.is_loader(thing)
            ):
                with suppress(StateError):  # some have no state until they are used or restored
                    made[name] = plain(entries.capture({name: thing})[name])
        return made

    def _compare_other(self, name: str, thing: Any, made: Any) -> bool:
        """Returns whether a new value was applied."""
        contents = entries.contents_of(thing)
        found = [
            Change(name, path, was, now, is_in_force=self._applies)
            for path, was, now in differences(plain(contents), made)
            if path and GROUPS not in path and name not in self._entry_of.values()
            if any(_is_hparam(path, was, now, *each) for each in self._hparams.items())
        ]
        self.changes += found
        if not found or not self._applies:
            return False
        for change in found:
            contents = with_value(contents, change.path, change.new)
        settings.load_contents(thing, contents)
        return True


def _is_hparam(path: Path, was: Any, now: Any, name: str, values: tuple[Any, Any]) -> bool:
    """Small whole numbers are often equal by chance, so their names must agree too."""
    is_named = str(path[-1]).strip("_") in name
    return (was, now) == values and (is_named or isinstance(now, float | str))


def _left_by_last_run(thing: Any) -> Settings | None:
    with suppress(TypeError):
        return _as_last_run_left.get(thing)
    return None


def _without_code(made: Settings) -> Settings:
    return {key: value for key, value in made.items() if key != CODE}


def _first_parameters(optimizer: Any) -> list[int | None]:
    return [id(group["params"][0]) if group["params"] else None for group in optimizer.param_groups]


def _in_live_order(optimizer: Any, firsts: Sequence[int | None], made: list[Any]) -> list[Any]:
    """A restore puts the groups in the saved order, with those that the run added at the end."""
    index_of = {id(p): i for i, group in enumerate(optimizer.param_groups) for p in group["params"]}
    order = sorted(range(len(made)), key=lambda index: index_of.get(firsts[index] or 0, index))
    return [made[index] for index in order][: len(optimizer.param_groups)]


def _comparable_groups(old: Settings, new: Settings) -> tuple[Settings, Settings]:
    """Give both the same groups, and `new` the base rates that a later scheduler will add."""
    olds, news = [*old[GROUPS], *new[GROUPS][len(old[GROUPS]) :]][: len(new[GROUPS])], []
    for before, now in zip(olds, new[GROUPS], strict=True):
        follows = "initial_lr" not in now and before.get("initial_lr") == before.get("lr", math.nan)
        news.append(now | {"initial_lr": now["lr"]} if follows else now)
    return {GROUPS: olds}, {GROUPS: news}
