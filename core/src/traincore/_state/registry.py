"""All that a run keeps: the user's state, the plugins' state and the random generators."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from traincore._plugins.plugin import Plugin
from traincore._state import entries, generators, modules
from traincore._state.checksums import checksum
from traincore._state.generators import GENERATOR_TYPES
from traincore._state.trees import copy_tree
from traincore._types.errors import StateError


class StateRegistry:
    def __init__(self, state: object, plugins: Iterable[Plugin]) -> None:
        self.state = entries.check_entries(state)
        self._plugins = {p.name: p.instance for p in plugins if entries.has_state_dict(p.instance)}
        self._learning_at_first = {k: modules.learning(m, {}) for k, m in self._modules()}
        self.unrestored: list[str] = []  # what read back otherwise than it was loaded
        self._restored_groups: dict[int, list[dict[str, Any]]] = {}  # by optimizer
        self._added: list[str] = []
        self._unclaimed: dict[str, Any] = {}  # saved from `add`, and waiting for it again
        self._devices: Mapping[str, list[str]] = {}
        self._source: object = None  # the checkpoint, until its position is reached

    def generators(self) -> dict[str, Any]:
        """The global generators, and those in the user's state."""
        own = {f"state/{k}": v for k, v in self.state.items() if isinstance(v, GENERATOR_TYPES)}
        return generators.global_generators() | own

    def capture_generators(self) -> dict[str, Any]:
        return generators.capture(self.generators())

    def restore_generators(self, states: Mapping[str, Any]) -> None:
        generators.start_accelerators(states)
        generators.restore(self.generators(), states)

    def capture(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The contents of the user's state, and the rest."""
        state, plugins = entries.capture(self.state), entries.capture(self._plugins)
        return state, {
            "plugins": plugins,
            "added": list(self._added),
            "devices": entries.devices_of(self.state, state),
            "plugin_devices": entries.devices_of(self._plugins, plugins),
            "generators": self.capture_generators(),
            "eval_mode": {name: modules.modules_in_eval_mode(m) for name, m in self._modules()},
            # Only what changed as the script ran: the rest is the script's to choose anew.
            "requires_grad": {
                name: modules.learning(m, unless=self._learning_at_first[name])
                for name, m in self._modules()
            },
        }

    def restore(self, state: Mapping[str, Any], rest: Mapping[str, Any], source: object) -> None:
        """Restore a checkpoint, but for what `finish_restore` leaves until its position is reached."""
        absent = [name for name in state if name not in self.state]
        self._unclaimed = {name: state[name] for name in absent if name in rest["added"]}
        self._devices, self._source = rest["devices"], source
        _refuse_unused([name for name in absent if name not in self._unclaimed], source)
        self._load(self.state, state, rest)
        self._restored_groups = {
            id(thing): [dict(group) for group in thing.param_groups]
            for thing in self.state.values()
            if isinstance(thing, Optimizer)
        }

    def add(self, name: str, thing: object) -> bool:
        """Add an entry, restored if a checkpoint is being resumed. Returns whether it is new."""
        entry = entries.check_entries({name: thing})
        if self.state.get(name, thing) is not thing:
            raise StateError(f"state[{name!r}] is another object already. Choose another name.")
        if name in self.state:
            return False
        if self._source is not None:
            self._undo_making(thing)
            entries.restore(entry, self._unclaimed, self._devices, self._source)
            del self._unclaimed[name]
        self.state[name] = thing
        self._added.append(name)
        if isinstance(thing, nn.Module):
            self._learning_at_first[name] = modules.learning(thing, {})
        return True

    def before_training(self) -> None:
        """Note that a training loop begins, so that later changes count as the run's own."""

    def copy_for_rollback(self, names: Iterable[str] | None = None) -> Callable[[], None]:
        """Copy the state, or some of it, and return a function that puts it back."""
        chosen = {name: self.state[name] for name in (self.state if names is None else names)}
        state, rest = self.capture()
        if names is not None:
            rest["plugins"] = {}
        state, rest = copy_tree(({name: state[name] for name in chosen}, rest))
        return lambda: self._load(chosen, state, rest)

    def checksums(self) -> dict[str, int]:
        return {name: checksum(value) for name, value in entries.capture(self.state).items()}

    def finish_restore(self, rest: Mapping[str, Any]) -> None:
        """Set what repeated code was bound to disturb: the generators and the modules' flags."""
        _refuse_unused(list(self._unclaimed), self._source)
        self._source = None
        self.restore_generators(rest["generators"])
        for name, module in self._modules():
            modules.set_modes(module, rest["eval_mode"].get(name, []))
            modules.set_learning(module, rest["requires_grad"].get(name, {}))

    def _load(
        self, chosen: Mapping[str, Any], state: Mapping[str, Any], rest: Mapping[str, Any]
    ) -> None:
        source = self._source or "the checkpoint"
        entries.restore(chosen, state, rest["devices"], source)
        saved_plugins = {k: v for k, v in self._plugins.items() if k in rest["plugins"]}
        entries.restore(saved_plugins, rest["plugins"], rest["plugin_devices"], source)

    def _undo_making(self, scheduler: Any) -> None:
        """A scheduler's constructor resets the rates of an optimizer that was just restored."""
        if isinstance(scheduler, LRScheduler) and id(scheduler.optimizer) in self._restored_groups:
            groups = scheduler.optimizer.param_groups
            # Other rates than the new scheduler's were chosen by the user, and stay.
            if [group["lr"] for group in groups] == getattr(scheduler, "_last_lr", None):
                restored = self._restored_groups[id(scheduler.optimizer)]
                for group, settings in zip(groups, restored, strict=False):
                    group.update(settings)

    def _modules(self) -> list[tuple[str, nn.Module]]:
        return [(k, v) for k, v in self.state.items() if isinstance(v, nn.Module)]


def _refuse_unused(names: list[str], source: object) -> None:
    # Going on would drop them from new checkpoints, and rotation would then delete them.
    entries.refuse_misfits(
        [f"{name} is in the checkpoint, but not in state" for name in names], source
    )
