"""The restore of one checkpoint's state, from entering the run until its position is reached."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from traincore._compat.optimizers import last_rates
from traincore._state import entries, optimizers, param_groups, read_back, schedulers
from traincore._state.skipped import Complete, completed
from traincore._state.tracking import EntryTracker, details_of
from traincore._state.views import named_tensors
from traincore._utils.messages import warn

_SHOWN = 8
_LOAD_FIX = "Have load_state_dict restore all that state_dict gives."
_METRIC_FIX = "Build the metric as it was saved, with only tensors and numbers as its states."
_FUNCTION_FIX = "Give a group that is added during the run the function of an earlier group."


class Restoration:
    """Restores the entries that the run has now, and those that the script adds on its way."""

    def __init__(
        self,
        state: Mapping[str, Any],
        trackers: Mapping[str, EntryTracker],
        rest: Mapping[str, Any],
        source: object,
        complete: Complete | None = None,
    ) -> None:
        """`state` and `trackers` are the registry's own mappings, which grow."""
        self.source = source
        self.unrestored: list[str] = []
        self.postponed: set[str] = set()
        """Optimizers that are loaded at the position, and that no rollback may touch."""
        self._state = state
        self._trackers = trackers
        self._rest = rest
        self._complete = complete
        self._unclaimed: dict[str, Any] = {}  # saved from `add_state`, and waiting for it again
        self._unmatched: dict[str, Any] = {}  # optimizers whose parameters are not all here yet
        self._restored_options: dict[int, list[dict[str, Any]]] = {}  # by optimizer
        self._at_finish: list[Callable[[], None]] = []
        self._unreported: dict[str, str] = {}  # each with its fix
        self._is_model_cast = False

    def start(self, saved: Mapping[str, Any]) -> None:
        absent = [name for name in saved if name not in self._state]
        self._unclaimed = {name: saved[name] for name in absent if name in self._rest["added"]}
        self._refuse_unused([name for name in absent if name not in self._unclaimed])
        self._restore(self._state, saved)
        if not self._unclaimed:
            self._report()

    def add(self, name: str, thing: Any) -> None:
        self._undo_construction(thing)
        self._restore({name: thing}, self._unclaimed)
        del self._unclaimed[name]

    def finish(self) -> None:
        self._refuse_unused(list(self._unclaimed))
        while self._at_finish:
            self._at_finish.pop()()
        self._complete = None  # which holds the checkpoint's files
        self._load_unmatched()
        for name, indices in self._rest.get("functions", {}).items():
            schedulers.drop_repeated_functions(self._state[name], indices)
            if not schedulers.restore_functions(self._state[name], indices):
                place = read_back.place(name, (schedulers.FUNCTIONS,))
                self._note([f"{place} lacks a function"], _FUNCTION_FIX)
        self._report()

    def _restore(self, chosen: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        saved = completed(saved, chosen, self._complete)
        self._find_unmatched(chosen, saved)
        ready = {name: thing for name, thing in chosen.items() if name not in self.postponed}
        self._load(ready, saved)
        for name, thing in ready.items():
            if optimizers.is_optimizer(thing):
                self._restored_options[id(thing)] = [dict(group) for group in thing.param_groups]
                first = self._trackers[name].first_groups
                self._at_finish.append(param_groups.ignore_repeated_additions(thing, first))

    def _load(self, chosen: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        rest, whole = self._rest, {**self._state, **chosen}
        failed = entries.restore(chosen, saved, rest["devices"], self.source, rest, whole)
        for name, prefix in failed:
            place = read_back.place(name, (prefix.removesuffix("."),) if prefix else ())
            self._note([f"the metric {place} lacks its saved state"], _METRIC_FIX)
        self._is_model_cast |= read_back.is_any_module_cast(chosen, saved)
        for name in chosen:
            self._trackers[name].restore(details_of(name, rest))
        for name, thing in chosen.items():
            # Without the parameters' dtypes, an optimizer's state is left as torch has cast it.
            is_cast = optimizers.is_optimizer(thing) and "parameter_dtypes" not in rest
            may_be_cast = is_cast or self._is_model_cast
            found = read_back.unrestored(name, thing, saved[name], may_be_cast=may_be_cast)
            self._note(found, _LOAD_FIX)

    def _find_unmatched(self, chosen: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        """Note the optimizers that train what the script has yet to make or to add to the state."""
        for name, layout in self._rest.get("groups", {}).items():
            if not optimizers.is_optimizer(chosen.get(name)) or name not in saved:
                continue
            if "removed" in layout or self._unclaimed.keys() - {name}:
                tensors = named_tensors({**self._state, **chosen})
                if any(each not in tensors for group in layout["names"] for each in group):
                    self._unmatched[name] = saved[name]
                    if "removed" in layout and not param_groups.fits(chosen[name], layout, tensors):
                        self.postponed.add(name)

    def _load_unmatched(self) -> None:
        unmatched, self._unmatched = self._unmatched, {}
        for name in unmatched:
            optimizer, layout = self._state[name], self._rest["groups"][name]
            tensors = named_tensors(self._state)
            if name in self.postponed or not param_groups.is_as_saved(optimizer, layout, tensors):
                self.postponed.add(name)
                self._load({name: optimizer}, unmatched)

    def _undo_construction(self, scheduler: Any) -> None:
        """A scheduler's constructor resets the rates of an optimizer that was just restored."""
        if isinstance(scheduler, LRScheduler) and id(scheduler.optimizer) in self._restored_options:
            groups = scheduler.optimizer.param_groups
            # Other rates than the new scheduler's were chosen by the user, and stay.
            if [group["lr"] for group in groups] == last_rates(scheduler):
                restored = self._restored_options[id(scheduler.optimizer)]
                for group, options in zip(groups, restored, strict=False):
                    group.update(options)

    def _refuse_unused(self, names: list[str]) -> None:
        # Going on would drop them from new checkpoints, and rotation would then delete them.
        problems = [f"{name} is in the checkpoint, but not in state" for name in names]
        entries.refuse_misfits(problems, self.source)

    def _note(self, differences: list[str], fix: str) -> None:
        new = [each for each in differences if each not in self.unrestored]
        self.unrestored += new
        self._unreported |= dict.fromkeys(new, fix)

    def _report(self) -> None:
        found, self._unreported = self._unreported, {}
        if found:
            shown = ", ".join(list(found)[:_SHOWN])
            more = f", and {len(found) - _SHOWN} more differ" if len(found) > _SHOWN else ""
            fixes = " ".join(dict.fromkeys(found.values()))
            warn(f"this resume may not be exact: after the restore, {shown}{more}. {fixes}")
