"""An optimizer's saved state by parameter name, from all the ranks that had the optimizer."""

from collections.abc import Mapping
from typing import Any

import torch

from traincore._checkpointing.pieces import Piece, conflict_in, joined
from traincore._checkpointing.saved_ranks import slice_of
from traincore._compat.fsdp1 import Slice, plain_name
from traincore._types.checkpoints import Snapshot

Names = list[list[str | None]]
"""An optimizer's parameters by group, with None for one that is in no entry of the state."""


def is_saved_optimizer(snapshot: Snapshot, entry: str) -> bool:
    """Whether the entry is an optimizer's `state_dict` in torch's form."""
    match snapshot.state[entry]:
        case {"state": dict(), "param_groups": [{"params": list()}, *_]}:
            return entry in snapshot.internal["kept"].get("groups", ())
    return False


def saved_names(snapshot: Snapshot, entry: str) -> Names:
    names: Names = snapshot.internal["kept"]["groups"][entry]["names"]
    return names


def plain_names(names: Names) -> list[list[str]]:
    """Names that no wrapper changes. A parameter with none is known by its place."""
    return [
        [plain_name(name or f"parameter {i} of group {g}") for i, name in enumerate(group)]
        for g, group in enumerate(names)
    ]


class OptimizerPieces:
    """Each parameter's state and options. Earlier snapshots win over later ones."""

    def __init__(self, entry: str, snapshots: Mapping[int, Snapshot]) -> None:
        self.options: dict[str, dict[str, Any]] = {}
        self.dtypes: dict[str, str] = {}
        self._states: dict[str, list[Piece]] = {}
        self._others: list[Piece] = []
        self._given: dict[int, torch.Tensor] = {}
        for rank, snapshot in snapshots.items():
            self._add(entry, rank, snapshot)

    def conflicts(self) -> dict[str, tuple[int, int]]:
        """For each parameter on whose state two ranks disagree, those ranks."""
        found = {"the rest of its state": conflict_in(self._others)}
        for name, states in self._states.items():
            keys = conflict_in([Piece(each.rank, sorted(each.value)) for each in states])
            values = (conflict_in(pieces) for pieces in self._by_key(name).values())
            found[f"the state of {name}"] = keys or next(filter(None, values), None)
        return {what: ranks for what, ranks in found.items() if ranks}

    def state_dict(
        self, groups: list[list[str]], held: Mapping[str, Slice | None]
    ) -> dict[str, Any]:
        """In torch's form. `held` names the parameters whose state is wanted, with their ranges."""
        state, packed, count = {}, [], 0
        for group in groups:
            options = self.options[group[0]] if group else next(iter(self.options.values()))
            packed.append(options | {"params": list(range(count, count + len(group)))})
            for index, name in enumerate(group, count):
                if name in held and (own := self._state_of(name, held[name])):
                    state[index] = own
            count += len(group)
        return {"state": state, "param_groups": packed, **self._others[0].value}

    def _add(self, entry: str, rank: int, snapshot: Snapshot) -> None:
        contents = dict(snapshot.state[entry])
        states, groups = contents.pop("state"), contents.pop("param_groups")
        self._others.append(Piece(rank, contents))
        dtypes = snapshot.internal["kept"].get("parameter_dtypes", {}).get(entry)
        is_partitioned = entry in snapshot.internal.get("partitioned", ())
        for group, names in zip(groups, plain_names(saved_names(snapshot, entry)), strict=True):
            options = {key: value for key, value in group.items() if key != "param_names"}
            for index, name in zip(group["params"], names, strict=True):
                self.options.setdefault(name, options)
                self.dtypes.setdefault(name, dtypes[index] if isinstance(dtypes, list) else dtypes)
                held, state = slice_of(snapshot, name), states.get(index) or {}
                if not _is_empty(held) and (state or not is_partitioned):
                    self._states.setdefault(name, []).append(Piece(rank, state, held))

    def _by_key(self, name: str) -> dict[str, list[Piece]]:
        pieces: dict[str, list[Piece]] = {}
        for rank, state, held in self._states.get(name, ()):
            for key, value in state.items():
                is_range = held and _has_shape(key, value, held.local_shape)
                pieces.setdefault(key, []).append(Piece(rank, value, held if is_range else None))
        return pieces

    def _state_of(self, name: str, wanted: Slice | None) -> dict[str, Any]:
        state = {}
        for key, pieces in () if _is_empty(wanted) else self._by_key(name).items():
            _, value, held = pieces[0]
            is_elementwise = held or (wanted and _has_shape(key, value, wanted.whole_shape))
            state[key] = value = joined(pieces, wanted if is_elementwise else None)
            # Ranks store an equal count of steps once, but each parameter must count its own.
            if isinstance(value, torch.Tensor):
                state[key] = value.clone() if id(value) in self._given else value
                self._given[id(value)] = value
        return state


def _is_empty(held: Slice | None) -> bool:
    return held is not None and 0 in held.local_shape


def _has_shape(key: str, value: Any, shape: tuple[int, ...]) -> bool:
    return key != "step" and getattr(value, "shape", None) == shape
