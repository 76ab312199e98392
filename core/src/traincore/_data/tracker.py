"""Saving what loaders keep between passes, and giving it back after a resume.

The run meets a loader only when a pass begins. So a loader that is new to a resumed run is matched
with a saved loader of its phase then. What the script makes or seeds anew for each pass is not
restored, because the script will do so again. Two passes show whether it does. After one pass,
an object counts as long-lived if it existed before the loops, and the next pass checks that guess.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from traincore._data.contents import STATE_DICT, WORKERS, LoaderContents
from traincore._data.script_variables import ExistingObjects
from traincore._data.states import LoaderState, ValueState, reference_to

_STORED_FIELDS = ("owner_type", "seed", "passes", "renewed", "replaces")


@dataclass(eq=False)
class TrackedState:
    """One piece of a loader's state, with what its passes have shown. Loaders may share it."""

    owner_type: str
    seed: int | None
    """`LoaderState.seed` as the first pass found it."""
    passes: int = 1
    renewed: bool = False
    """The script sets it again for each pass."""
    replaces: bool = False
    """It took the place of another in this epoch, so the script may make one in each epoch."""
    saved: Any = None
    """Its contents in the checkpoint."""
    live: LoaderState | None = None
    is_used: bool = False
    """A pass has changed it. Only such state is saved."""
    open_passes: int = 0
    version_at_start: object = None
    version_at_end: object = None

    def begin_pass(self) -> None:
        assert self.live is not None
        self.open_passes += 1
        if self.open_passes == 1:
            version = self.live.version()
            if self.version_at_end not in (None, version):
                self.renewed |= self.live.was_set_by_script(self.version_at_start)
            self.version_at_start = version

    def note_use(self) -> None:
        """Note what the open pass has done to it so far."""
        if self.live is not None and self.open_passes and self.live.owner() is not None:
            self.version_at_end = version = self.live.version()
            self.is_used |= version is None or version != self.version_at_start

    def capture(self) -> Any:
        if self.live is None:
            return self.saved
        self.note_use()
        return self.live.capture() if self.is_used and self.live.owner() is not None else None


@dataclass(eq=False)
class TrackedLoader:
    """A loader that keeps state between passes."""

    phase: str
    type_name: str
    signature: str
    states: dict[str, TrackedState] = field(default_factory=dict)
    """By their paths in `LoaderContents.states`."""
    reference: Callable[[], Any] | None = None
    """None while no loader of the resumed run has been matched with it."""

    def end_pass(self) -> None:
        for state in self.states.values():
            state.note_use()
            state.open_passes -= 1


class LoaderTracker:
    """Keeps a `TrackedLoader` for each loader of a run that has state."""

    def __init__(
        self, saved: Mapping[str, Any] | None, warn_inexact: Callable[[str], None]
    ) -> None:
        self.loaders = _load(saved) if saved else []
        self.existing = ExistingObjects()
        """What the script had made before its loops."""
        self._warn_inexact = warn_inexact
        self._lacks_inner_values = saved is not None and "states" not in saved
        self._guesses: dict[tuple[str, str, str], bool] = {}
        """By phase, signature and path: whether a state with one pass was taken as long-lived."""

    def undecided_types(self) -> set[str]:
        """The types of the saved states for which `existing` decides whether they are restored."""
        return {
            state.owner_type
            for state in self._states()
            if state.passes == 1 and not state.renewed and state.saved is not None
        }

    def knows(self, live: LoaderState) -> bool:
        return self._state_of(live) is not None

    def begin_pass(self, contents: LoaderContents, phase: str) -> TrackedLoader | None:
        """Restore the loader's state, if this is its first pass since a resume."""
        if not contents.states:
            return None
        key = phase, contents.signature()
        guesses = {path: self._guesses.pop((*key, path), None) for path in contents.states}
        main = contents.main
        loader = next((x for x in self.loaders if x.reference and x.reference() is main), None)
        loader = loader or self._restore(contents, phase) or self._add(contents, phase)
        self._update(loader, contents, passes=1)
        for path, guess in guesses.items():
            if guess is not None:
                self._check_guess(guess, loader.states[path], path)
        return loader

    def continue_pass(
        self, contents: LoaderContents, phase: str, index: int | None
    ) -> TrackedLoader | None:
        """Match the loader of the interrupted pass, and restore its generators and counters."""
        if index is None:
            return self.begin_pass(contents, phase)
        loader = self.loaders[index]
        loader.reference = _reference_to_loader(contents)
        for path, live in contents.states.items():
            if (state := loader.states.get(path)) is not None and not self.knows(live):
                state.live, state.is_used = live, state.saved is not None
                if state.is_used and isinstance(live, ValueState):
                    live.restore(state.saved)
        self._update(loader, contents, passes=0)
        return loader

    def end_epoch(self) -> None:
        if self._lacks_inner_values:
            self._lacks_inner_values = False
            self._warn_of_unsaved_generators()
        for state in self._states():
            if state.replaces:  # its passes in one epoch do not show that it outlives the epoch
                state.passes, state.replaces = 1, False

    def state_dict(self) -> dict[str, Any]:
        states = self._states()
        return {
            "states": [
                {name: getattr(state, name) for name in _STORED_FIELDS} | {"saved": state.capture()}
                for state in states
            ],
            "slots": [
                {
                    "phase": loader.phase,
                    "kind": loader.type_name,
                    "look": loader.signature,
                    "states": {path: states.index(state) for path, state in loader.states.items()},
                }
                for loader in self.loaders
            ],
        }

    def _states(self) -> list[TrackedState]:
        return list(dict.fromkeys(s for loader in self.loaders for s in loader.states.values()))

    def _state_of(self, live: LoaderState) -> TrackedState | None:
        return next((s for s in self._states() if s.live and s.live.is_same_as(live)), None)

    def _update(self, loader: TrackedLoader, contents: LoaderContents, passes: int) -> None:
        """Make the loader's states those that it has now, and begin a pass over each."""
        states = {}
        for path, live in contents.states.items():
            before, state = loader.states.get(path), self._state_of(live)
            if state is None:
                owner_type = type(live.owner()).__name__
                state = TrackedState(owner_type, live.seed(), replaces=before is not None)
            elif state is before:
                state.passes += passes
            state.live = live
            state.begin_pass()
            states[path] = state
        loader.states = states

    def _add(self, contents: LoaderContents, phase: str) -> TrackedLoader:
        loader = TrackedLoader(phase, type(contents.main).__name__, contents.signature())
        loader.reference = _reference_to_loader(contents)
        for index, old in enumerate(self.loaders):
            if old.phase == phase and old.reference is not None and old.reference() is None:
                loader.states = old.states  # the script makes the loader anew
                self.loaders[index] = loader
                return loader
        self.loaders.append(loader)
        return loader

    def _restore(self, contents: LoaderContents, phase: str) -> TrackedLoader | None:
        if (loader := self._find_saved(contents, phase)) is None:
            return None
        loader.reference = _reference_to_loader(contents)
        is_alike = loader.signature == contents.signature()
        # Before any is restored, because loading a `state_dict` may change the others.
        seeds = {path: live.seed() for path, live in contents.states.items()}
        for path, live in contents.states.items():
            state = loader.states.get(path)
            if state is None or state.saved is None or state.live is not None or self.knows(live):
                continue
            if state.renewed:
                state.live = live
                continue
            # A generator that was never seeded, or that a notebook has used, starts differently.
            may_differ = is_alike and state.passes > 1 and type(live) is ValueState
            if state.seed != seeds[path] and not may_differ:
                continue
            is_long_lived = (
                state.passes > 1 or live.is_always_long_lived() or live.owner() in self.existing
            )
            if is_long_lived and (obstacle := live.obstacle(state.saved)):
                self._warn_inexact(obstacle)
            elif state.passes == 1:
                self._guesses[phase, loader.signature, path] = is_long_lived
            if is_long_lived:
                live.restore(state.saved)
                state.live, state.is_used = live, True
        return loader

    def _find_saved(self, contents: LoaderContents, phase: str) -> TrackedLoader | None:
        in_phase = [
            loader
            for loader in self.loaders
            if loader.reference is None
            and (loader.phase, loader.type_name) == (phase, type(contents.main).__name__)
        ]
        alike = [loader for loader in in_phase if loader.signature == contents.signature()]
        candidates = alike or in_phase
        if len(candidates) > 1 and any(map(_has_state_to_restore, candidates)):
            self._warn_inexact(
                f"several loaders of {phase!r} look alike, so their saved states may be swapped. "
                "Give evaluations different names, and put loaders' generators in state"
            )
        return next(iter(candidates), None)

    def _warn_of_unsaved_generators(self) -> None:
        for loader in self.loaders:
            for path, state in loader.states.items():
                is_generator = isinstance(state.live, ValueState) and not state.live.is_counter
                if is_generator and state.is_used and not path.startswith("generator/"):
                    self._warn_inexact(
                        f"{path} is a generator, which the earlier traincore did not save"
                    )

    def _check_guess(self, was_restored: bool, now: TrackedState, path: str) -> None:
        is_long_lived = now.passes > 1 and not now.renewed
        if was_restored != is_long_lived:
            what = {"generator": "a loader's generator", "iterator": "the loader's iterator"}.get(
                path.partition("/")[0], path
            )
            self._warn_inexact(
                f"after one pass it was not clear whether {what} is made or seeded anew for each "
                "pass, and the guess was wrong. Make it once, before the loops, or put it in state"
            )


def _reference_to_loader(contents: LoaderContents) -> Callable[[], Any]:
    """Built-in iterators allow no weak reference. Each counts as made anew, so none is kept."""
    is_builtin = type(contents.main).__module__ in ("builtins", "itertools")
    return (lambda: None) if is_builtin else reference_to(contents.main)


def _has_state_to_restore(loader: TrackedLoader) -> bool:
    return any(
        state.saved is not None and not state.renewed and not path.startswith("iterator/")
        for path, state in loader.states.items()
    )


def _load(saved: Mapping[str, Any]) -> list[TrackedLoader]:
    if "states" not in saved:
        return _load_first_release(saved)
    states = [TrackedState(**fields) for fields in saved["states"]]
    return [
        TrackedLoader(
            slot["phase"],
            slot["kind"],
            slot["look"],
            {path: states[index] for path, index in slot["states"].items()},
        )
        for slot in saved["slots"]
    ]


def _load_first_release(saved: Mapping[str, Any]) -> list[TrackedLoader]:
    """Version 0.1.0 stored a loader's own generators, its workers and its `state_dict` apart."""
    generators = [
        TrackedState("Generator", g["seed"], g["passes"], g["renewed"], saved=g["state"])
        for g in saved["generators"]
    ]
    loaders = []
    for slot in saved["slots"]:
        states = {f"generator/{i}": generators[at] for i, at in enumerate(slot["generators"])}
        for path, key in ((STATE_DICT, "own_state"), (WORKERS, "workers")):
            states[path] = TrackedState(slot["kind"], None, slot["passes"], saved=slot[key])
        loaders.append(TrackedLoader(slot["phase"], slot["kind"], slot["look"], states))
    return loaders
