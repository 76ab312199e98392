"""Giving one rank its part of a state that was split over the ranks in another way.

A module's keys and an optimizer's state are matched by name. Nothing is guessed: where two ranks
saved different parameters or optimizer state under one name, that is a conflict.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from traincore._checkpointing.optimizer_pieces import (
    Names,
    OptimizerPieces,
    is_saved_optimizer,
    plain_names,
    saved_names,
)
from traincore._checkpointing.pieces import Piece, conflict_in, joined
from traincore._checkpointing.saved_ranks import own_parameters, slice_of
from traincore._compat.fsdp1 import plain_name
from traincore._state import zero
from traincore._state.comparison import Path
from traincore._state.layout import Layout
from traincore._state.leaves import leaves, with_values
from traincore._state.members import Members
from traincore._state.optimizers import is_optimizer
from traincore._state.read_back import place
from traincore._state.row_shards import name_of
from traincore._state.tracking import DETAILS
from traincore._state.views import named_tensors
from traincore._types.checkpoints import Snapshot


class Resharding:
    """`snapshot` is the first of `snapshots`, with the state that the live one needs."""

    def __init__(self, snapshots: dict[int, Snapshot], live: Layout) -> None:
        self.conflicts: list[str] = []
        self.missing: list[str] = []
        self.unused: set[str] = set()
        """What some ranks saved and this one has no place for. Another rank must take it."""
        self._snapshots = snapshots
        self._live = live
        self._parameters = own_parameters(snapshots)
        home = next(iter(snapshots.values()))
        self._kept = dict(home.internal["kept"])
        self._kept |= {key: dict(self._kept.get(key, {})) for key in ("devices", *DETAILS)}
        names = dict.fromkeys(name for each in snapshots.values() for name in each.state)
        state = {name: self._entry(name) for name in names if self._is_wanted(name, home)}
        self.unused |= {place(name, ()) for name in names if name not in state}
        self.missing += [place(name, ()) for name in live.state if name not in state]
        internal = {**home.internal, "kept": self._kept, "gradients": dict(self._gradients())}
        self.snapshot = replace(home, state=state, internal=internal)

    def _is_wanted(self, name: str, home: Snapshot) -> bool:
        return name in self._live.state or name in home.internal["kept"]["added"]

    def _entry(self, name: str) -> Any:
        holders = {rank: each for rank, each in self._snapshots.items() if name in each.state}
        thing = self._live.state.get(name)
        self._merge_details(name, holders)
        if isinstance(thing, nn.Module):
            if all(isinstance(each.state[name], Mapping) for each in holders.values()):
                return self._module(name, holders)
        elif is_optimizer(thing) and all(is_saved_optimizer(h, name) for h in holders.values()):
            return self._optimizer(name, holders)
        return self._other(name, holders)

    def _module(self, name: str, holders: Mapping[int, Snapshot]) -> dict[str, Any]:
        pieces: dict[str, list[Piece]] = {}
        for rank, snapshot in holders.items():
            for key, value in snapshot.state[name].items():
                held = slice_of(snapshot, f"{name}.{key}")
                pieces.setdefault(key, []).append(Piece(rank, value, held))
        live, state = self._live.contents.get(name, {}), {}
        stems = {key: key.removesuffix("_orig").removesuffix("_mask") for key in pieces}  # pruned
        for key, saved in pieces.items():
            if key not in live and stems[key] not in live:
                self.unused.add(place(name, (key,)))
                continue
            if (name, key) in self._parameters:
                self._note(place(name, (key,)), conflict_in(saved))
            state[key] = joined(saved, self._live.slices.get(f"{name}.{key}"))
        known = {*pieces, *stems.values()}
        self.missing += [place(name, (key,)) for key in live if key not in known]
        return state

    def _optimizer(self, name: str, holders: Mapping[int, Snapshot]) -> Any:
        optimizer, saved = self._live.state[name], OptimizerPieces(name, holders)
        for what, ranks in saved.conflicts().items():
            self._note(f"{place(name, ())}: {what}", ranks)
        tensors = named_tensors(self._live.state)
        by_id = {id(tensor): key for key, tensor in tensors.items()}
        live: Names = [[by_id.get(id(p)) for p in g["params"]] for g in optimizer.param_groups]
        layout = self._groups(name, holders, live, saved.options.keys() & map(plain_name, tensors))
        groups = plain_names(layout["names"])
        names = [each for group in groups for each in group]
        if absent := [each for each in names if each not in saved.options]:
            self.missing += [f"{place(name, ())}: the state of {each}" for each in absent]
            return {}
        self.unused |= {
            f"{place(name, ())}: the state of {n}" for n in saved.options.keys() - names
        }
        held = {each: self._live.slices.get(each) for each in names}
        if zero.is_zero(optimizer):
            own = set(map(id, zero.own_parameters(optimizer)))
            pairs = zip(plain_names(live), optimizer.param_groups, strict=True)
            held = {n: None for ns, g in pairs for n, p in zip(ns, g["params"]) if id(p) in own}  # noqa: B905
        self._kept["groups"][name] = layout
        self._kept["parameter_dtypes"][name] = [saved.dtypes[each] for each in names]
        return saved.state_dict(groups, held)

    def _groups(
        self, name: str, holders: Mapping[int, Snapshot], live: Names, at_hand: set[str]
    ) -> Mapping[str, Any]:
        """If the run has changed the groups, those of a rank with the same parameters."""
        wanted = at_hand.union(*plain_names(live))
        for snapshot in holders.values():
            layout: Mapping[str, Any] = snapshot.internal["kept"]["groups"][name]
            trained = set[str]().union(*plain_names(saved_names(snapshot, name)))
            if "removed" in layout and wanted - set(layout["removed"]) == trained:
                return layout
        return {"names": live}

    def _other(self, name: str, holders: Mapping[int, Snapshot]) -> Any:
        """Only its owner could split any other entry, so what is trained must be on all ranks."""
        pieces: dict[Path, dict[int, Piece]] = {}
        trained = set(self._parameters)
        for rank, snapshot in holders.items():
            for path, value, is_optimizer_state in leaves(snapshot.state[name], (name,)):
                held = slice_of(snapshot, name_of(path))
                pieces.setdefault(path, {})[rank] = Piece(rank, value, held)
                trained.update([path] if is_optimizer_state or held else [])
        ranges = {}
        for path, by_rank in pieces.items():
            saved = list(by_rank.values())
            if path in trained and (lacking := holders.keys() - by_rank.keys()):
                self._note(place(name, path[1:]), (saved[0].rank, min(lacking)))
            elif path in trained:
                self._note(place(name, path[1:]), conflict_in(saved))
            if (wanted := self._live.slices.get(name_of(path))) or saved[0].held:
                ranges[path[1:]] = joined(saved, wanted)
        return with_values(next(iter(holders.values())).state[name], ranges)

    def _merge_details(self, name: str, holders: Mapping[int, Snapshot]) -> None:
        """A module's details are by layer or key, and a restore skips those that it lacks."""
        is_module = isinstance(self._live.state.get(name), nn.Module)
        sources = list(holders.values())[: None if is_module else 1]
        for key in ("devices", *DETAILS):
            kept = (each.internal["kept"].get(key, {}) for each in sources)
            match [each[name] for each in kept if name in each]:
                case [dict(), _, *_] as found:
                    self._kept[key][name] = {k: v for d in reversed(found) for k, v in d.items()}
                case [list(), _, *_] as found:
                    self._kept[key][name] = list({each: None for items in found for each in items})
                case [only]:
                    self._kept[key][name] = only

    def _gradients(self) -> Iterator[tuple[str, Any]]:
        pieces: dict[str, list[Piece]] = {}
        for rank, snapshot in self._snapshots.items():
            for name, gradient in snapshot.internal.get("gradients", {}).items():
                if gradient is not None:
                    held = slice_of(snapshot, plain_name(name))
                    is_range = held and gradient.shape == held.local_shape
                    piece = Piece(rank, gradient, held if is_range else None)
                    pieces.setdefault(plain_name(name), []).append(piece)
                else:  # it stands for zeros
                    pieces.setdefault(plain_name(name), [])
        for name in Members(self._live.state).trained_tensors() if pieces else ():
            if (saved := pieces.get(plain_name(name))) is not None:
                yield (
                    name,
                    joined(saved, self._live.slices.get(plain_name(name))) if saved else None,
                )

    def _note(self, what: str, ranks: tuple[int, int] | None) -> None:
        if ranks:
            self.conflicts.append(f"{what} differs between ranks {min(ranks)} and {max(ranks)}")
