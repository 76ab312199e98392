"""All that a run keeps: the user's state, the plugins' state and the random generators."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from traincore._state import devices, entries, generators, optimizers, param_groups
from traincore._state.checksums import checksum
from traincore._state.generators import GENERATOR_TYPES
from traincore._state.objects.state import ObjectState
from traincore._state.restoration import Restoration
from traincore._state.saved_tensors import Release, equal_in_checkpoint, releasing
from traincore._state.tracking import DETAILS, EntryTracker, details_of
from traincore._state.trees import copy_tree
from traincore._state.views import named_tensors, view_of
from traincore._types.checkpoints import Snapshot
from traincore._types.errors import StateError


class NamedInstance(Protocol):
    """All that the registry needs of a plugin."""

    @property
    def name(self) -> str: ...

    @property
    def instance(self) -> Any: ...


class StateRegistry:
    """Captures and restores a run's state.

    A resume calls `restore` as the run is entered, and `finish_restore` once the script has come
    back to the checkpoint's position. What the code in between changes is undone with
    `copy_for_rollback`.
    """

    def __init__(self, state: object, plugins: Iterable[NamedInstance]) -> None:
        self.state = entries.check_entries(state)
        self._plugins = {p.name: p.instance for p in plugins if entries.has_state_dict(p.instance)}
        self._trackers = {name: EntryTracker(thing) for name, thing in self.state.items()}
        self._added: list[str] = []
        self._is_training = False
        self._restoration: Restoration | None = None
        self._is_restoring = False
        # What the checkpoint holds, from the restore until its position is reached.
        self._saved: Mapping[str, Any] = {}
        self._release: Release | None = None

    @property
    def unrestored(self) -> list[str]:
        """What a resume could not put back, each as a phrase for the user."""
        return self._restoration.unrestored if self._restoration else []

    def generators(self) -> dict[str, Any]:
        """The global generators, and those in the user's state."""
        own = {f"state/{k}": v for k, v in self.state.items() if isinstance(v, GENERATOR_TYPES)}
        for name, thing in self.state.items():
            if isinstance(thing, ObjectState):
                own |= {f"state/{name}.{path}": each for path, each in thing.generators().items()}
        return generators.global_generators() | own

    def capture_generators(self) -> dict[str, Any]:
        return generators.capture(self.generators() | devices.own_generators(self.state))

    def restore_generators(self, states: Mapping[str, Any]) -> None:
        generators.start_accelerators(states)
        generators.restore(self.generators() | devices.own_generators(self.state), states)

    def capture(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The contents of the user's state, and the rest."""
        state, plugins = entries.capture(self.state), entries.capture(self._plugins)
        rest: dict[str, Any] = {
            "plugins": plugins,
            "added": list(self._added),
            "devices": entries.devices_of(self.state, state),
            "plugin_devices": entries.devices_of(self._plugins, plugins),
            "generators": self.capture_generators(),
            **{key: {} for key in DETAILS},
        }
        if own_devices := devices.own_devices(self.state):
            rest["own_devices"] = own_devices
        views = {name: view_of(thing) for name, thing in self.state.items()}
        has_optimizer = any(map(optimizers.is_optimizer, self.state.values()))
        tensors = named_tensors(self.state, views) if has_optimizer else {}
        names = dict(zip(map(id, tensors.values()), tensors, strict=True))
        for name, tracker in self._trackers.items():
            for key, value in tracker.capture(views[name], names).items():
                rest[key][name] = value
        return state, rest

    def restore(self, snapshot: Snapshot, source: object) -> None:
        """Restore a checkpoint, except what `finish_restore` sets at its position."""
        self._saved, self._release = snapshot.state, snapshot.release
        rest = snapshot.internal["kept"]
        self._restoration = Restoration(self.state, self._trackers, rest, source, snapshot.complete)
        self._is_restoring = True
        with releasing(self._release):
            self._restoration.start(snapshot.state)
        self._load_plugins(rest, source)

    def add(self, name: str, thing: object) -> bool:
        """Add an entry, restored if a checkpoint is being resumed. Returns whether it is new."""
        entries.check_entries({name: thing})
        if self.state.get(name, thing) is not thing:
            raise StateError(f"state[{name!r}] is another object already. Choose another name.")
        if name in self.state:
            return False
        self._trackers[name] = EntryTracker(thing)
        if self._restoration is not None and self._is_restoring:
            try:
                with releasing(self._release):
                    self._restoration.add(name, thing)
            except BaseException:
                del self._trackers[name]
                raise
        if self._is_training:
            self._trackers[name].before_training()
        self.state[name] = thing
        self._added.append(name)
        return True

    def before_training(self) -> None:
        """Note that a training loop begins, so that later changes count as the run's own."""
        if not self._is_training:
            self._is_training = True
            for tracker in self._trackers.values():
                tracker.before_training()

    def copy_for_rollback(self, names: Iterable[str] | None = None) -> Callable[[], None]:
        """Return a function that puts the state, or some of it, back as it is now.

        Large tensors that are still as the checkpoint has them are not copied.
        """
        chosen = {name: self.state[name] for name in (self.state if names is None else names)}
        state, rest = self.capture()
        needed = ("devices", "plugin_devices", *entries.LOADING_DETAILS)
        rest = {key: rest[key] for key in needed} | {
            "plugins": rest["plugins"] if names is None else {}
        }
        state, release = {name: state[name] for name in chosen}, self._release
        with releasing(release):
            state, rest = copy_tree((state, rest), known=equal_in_checkpoint(state, self._saved))
        groups = {
            name: param_groups.groups_of(thing)
            for name, thing in chosen.items()
            if optimizers.is_optimizer(thing)
        }

        def roll_back() -> None:
            restoration = self._restoration
            postponed = restoration.postponed if restoration else ()
            source = restoration.source if restoration else "the checkpoint"
            loaded = {name: thing for name, thing in chosen.items() if name not in postponed}
            for name in groups.keys() & loaded.keys():
                param_groups.arrange(loaded[name], groups[name])
                optimizers.free_state(loaded[name], state[name])
            with releasing(release):
                entries.restore(loaded, state, rest["devices"], source, rest)
            self._load_plugins(rest, source)

        return roll_back

    def checksums(self) -> dict[str, int]:
        return {name: checksum(value) for name, value in entries.capture(self.state).items()}

    def finish_restore(self, rest: Mapping[str, Any]) -> None:
        """Set what repeated code was bound to disturb: generators, modes, flags and attributes."""
        if self._restoration is not None:
            self._restoration.finish()
        self._is_restoring = False
        self.close_checkpoint()
        for name, tracker in self._trackers.items():
            tracker.finish_restore(details_of(name, rest), has_attributes="attributes" in rest)
        self.restore_generators(rest["generators"])

    def close_checkpoint(self) -> None:
        """Let go of the checkpoint's tensors, and so of their memory or files."""
        self._saved, self._release = {}, None

    def release(self) -> None:
        """Let go of the user's objects. `state` is emptied in place, as other parts share it."""
        self.state.clear()
        self._trackers.clear()
        self._restoration = None

    def _load_plugins(self, rest: Mapping[str, Any], source: object) -> None:
        saved = {k: v for k, v in self._plugins.items() if k in rest["plugins"]}
        entries.restore(saved, rest["plugins"], rest["plugin_devices"], source)
