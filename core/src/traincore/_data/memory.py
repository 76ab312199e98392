"""What loaders carry from one pass to the next, and handing that back to them after a resume.

A loader's own generator, its persistent workers and its `state_dict` outlive a pass, but the run
meets a loader only when a pass begins. So each gets a slot here, and after a resume a loader
claims the saved slot of its phase. What the script makes anew for every pass is not restored: the
script will make it again. Two passes show which is which. After only one, what existed before the
loops counts as long-lived.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from traincore._data import inspection
from traincore._data.groups import length_of
from traincore._data.tracked import tracked_workers
from traincore._state import generators
from traincore._state.entries import has_state_dict
from traincore._state.trees import copy_tree


@dataclass
class _Generator:
    seed: int
    passes: int = 0
    renewed: bool = False
    """The script seeds it again, or replaces it, for each pass."""
    state: bytes = b""
    live: torch.Generator | None = None


@dataclass
class Slot:
    phase: str
    kind: str
    look: str
    """Tells it from other loaders of its phase."""
    generators: list[_Generator] = field(default_factory=list)
    passes: int = 0
    workers: Mapping[str, Any] | None = None
    """Persistent workers as they were saved, until they are started again."""
    own_state: Any = None
    loader: Callable[[], Any] | None = None
    """A weak reference, once a loader has claimed the slot."""


class LoaderMemory:
    def __init__(
        self, saved: Mapping[str, Any] | None, warn_inexact: Callable[[str], None]
    ) -> None:
        self._warn_inexact = warn_inexact
        self._existing: set[int] = set()
        self._guesses: dict[tuple[str, str], bool] = {}  # by phase and look: does it run on?
        pool = [_Generator(**fields) for fields in saved["generators"]] if saved else []
        self.slots = [
            Slot(**{**fields, "generators": [pool[index] for index in fields["generators"]]})
            for fields in (saved["slots"] if saved else ())
        ]

    def note_what_exists(self, loaders: list[DataLoader[Any]]) -> None:
        """Call before the loops. What was used just once is long-lived if it exists by now."""
        things: list[object] = [
            *loaders,
            *(g for x in loaders for g in inspection.own_generators(x)),
        ]
        if any(slot.passes == 1 for slot in self.slots):
            kinds = {torch.Generator.__name__, *(slot.kind for slot in self.slots)}
            things += (t for t in inspection.named_by_script() if type(t).__name__ in kinds)
        self._existing = set(map(id, things))

    def begin_pass(self, loader: Any, phase: str, kept: Mapping[str, Any]) -> Slot | None:
        """Find a loader's slot. The generators in `kept` are restored elsewhere."""
        own = [g for g in inspection.own_generators(loader) if g not in kept.values()]
        if not (own or has_state_dict(loader) or getattr(loader, "persistent_workers", False)):
            return None
        self._check_guess(self._guesses.pop((phase, _look_of(loader)), None), own)
        slot = next((s for s in self.slots if s.loader and s.loader() is loader), None)
        slot = slot or self._claim(loader, phase, own) or self._new_slot(loader, phase)
        memories = []
        for generator in own:
            memory = self._memory_of(generator)
            if memory is None:
                replaces = bool(slot.generators)
                memory = _Generator(generator.initial_seed(), renewed=replaces, live=generator)
            elif _is_freshly_seeded(generator):
                memory.renewed = True
            memory.passes += 1
            memories.append(memory)
        slot.generators = memories
        slot.passes += 1
        return slot

    def continue_pass(self, loader: Any, index: int | None, kept: Mapping[str, Any]) -> Slot | None:
        """Give a loader the slot of the pass that a checkpoint interrupted."""
        if index is None:
            return None
        slot = self.slots[index]
        slot.loader = _reference_to(loader)
        own = [g for g in inspection.own_generators(loader) if g not in kept.values()]
        for memory, generator in zip(slot.generators, own, strict=False):
            memory.live = generator
            generators.set_state(generator, memory.state)
        return slot

    def knows(self, generator: object) -> bool:
        return self._memory_of(generator) is not None

    def state_dict(self) -> dict[str, Any]:
        pool = {id(memory): memory for slot in self.slots for memory in slot.generators}
        return {
            "generators": [_saved_generator(memory) for memory in pool.values()],
            "slots": [_saved_slot(slot, list(pool)) for slot in self.slots],
        }

    def _check_guess(self, guess: bool | None, own: list[torch.Generator]) -> None:
        """A second pass shows whether a generator that was used just once was judged rightly."""
        runs_on = any(self.knows(g) and not _is_freshly_seeded(g) for g in own)
        if guess not in (None, runs_on):
            self._warn_inexact(
                "after one pass it was not clear whether a loader's generator is seeded again for "
                "each pass, and it was judged wrongly. Put that generator in state"
            )

    def _memory_of(self, generator: object) -> _Generator | None:
        return next((g for s in self.slots for g in s.generators if g.live is generator), None)

    def _claim(self, loader: Any, phase: str, own: list[torch.Generator]) -> Slot | None:
        saved = [s for s in self.slots if s.loader is None and s.kind == type(loader).__name__]
        alike = [slot for slot in saved if slot.look == _look_of(loader)]
        in_phase = [slot for slot in saved if slot.phase == phase]
        candidates = [slot for slot in alike if slot.phase == phase] or in_phase
        if not candidates:
            return None
        if len(candidates) > 1:
            self._warn_inexact(
                f"several loaders of {phase!r} look alike, so their saved states may be swapped. "
                "Give evaluations different names, and put loaders' generators in state"
            )
        slot = candidates[0]
        slot.loader = _reference_to(loader)
        for memory, generator in zip(slot.generators, own, strict=False):
            is_taken = memory.live is not None or self.knows(generator)
            if is_taken or memory.renewed or memory.seed != generator.initial_seed():
                continue
            if memory.passes == 1:
                self._guesses[phase, slot.look] = id(generator) in self._existing
            if memory.passes > 1 or id(generator) in self._existing:
                memory.live = generator
                generators.set_state(generator, memory.state)
        if slot.passes == 1 and id(loader) not in self._existing:
            slot.passes, slot.workers = 0, None
        elif slot.own_state is not None and has_state_dict(loader):
            loader.load_state_dict(copy_tree(slot.own_state))
            with generators.undisturbed():
                loader.state_dict()  # torchdata's puts off loading until now, and draws a seed
        return slot

    def _new_slot(self, loader: Any, phase: str) -> Slot:
        slot = Slot(phase, type(loader).__name__, _look_of(loader), loader=_reference_to(loader))
        for index, old in enumerate(self.slots):
            if old.phase == phase and old.loader and old.loader() is None:  # it is made anew
                slot.generators = old.generators
                self.slots[index] = slot
                return slot
        self.slots.append(slot)
        return slot


def _reference_to(loader: object) -> Callable[[], Any]:
    try:
        return weakref.ref(loader)
    except TypeError:
        return lambda: loader


def _look_of(loader: Any) -> str:
    if not isinstance(loader, DataLoader):
        return str(length_of(loader))
    seeds = [generator.initial_seed() for generator in inspection.own_generators(loader)]
    dataset = type(loader.dataset).__name__, length_of(loader.dataset)
    return repr((*dataset, loader.batch_size, loader.num_workers, seeds))


def _is_freshly_seeded(generator: torch.Generator) -> bool:
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return torch.equal(fresh.get_state(), generator.get_state())


def _saved_generator(memory: _Generator) -> dict[str, Any]:
    state = memory.state if memory.live is None else generators.get_state(memory.live)
    return {"seed": memory.seed, "passes": memory.passes, "renewed": memory.renewed, "state": state}


def _saved_slot(slot: Slot, pool: list[int]) -> dict[str, Any]:
    workers, own_state = slot.workers, slot.own_state
    if slot.loader is not None:
        loader = slot.loader()
        tracked = tracked_workers(loader)
        workers = {"birth": tracked.birth, "workers": dict(tracked.workers)} if tracked else None
        own_state = loader.state_dict() if has_state_dict(loader) else None
    return {
        "phase": slot.phase,
        "kind": slot.kind,
        "look": slot.look,
        "passes": slot.passes,
        "generators": [pool.index(id(memory)) for memory in slot.generators],
        "workers": workers,
        "own_state": own_state,
    }
