"""Which devices are this rank's own, so that saved state follows it to other indices."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict

import torch

from traincore._state.members import Members
from traincore._types.checkpoints import Snapshot

_BACKENDS: Mapping[str, Any] = {"cuda": torch.cuda, "xpu": torch.xpu}
_LISTS_OF_DEVICES = ("devices", "plugin_devices")


class OwnDevices(TypedDict):
    """The devices of one kind of accelerator that a rank uses."""

    current: int
    trained: list[int]
    """Those of the state's parameters, in the order in which they first appear."""


def own_devices(state: Mapping[str, Any]) -> dict[str, OwnDevices]:
    """For each kind of accelerator that is in use."""
    found: dict[str, OwnDevices] = {}
    for kind, backend in _BACKENDS.items():
        if backend.is_initialized():
            devices = dict.fromkeys(each.device for each in Members(state).tensors())
            trained = [each.index for each in devices if each.type == kind]
            found[kind] = {"current": backend.current_device(), "trained": trained}
    return found


def own_generators(state: Mapping[str, Any]) -> dict[str, torch.Generator]:
    """The generators of this rank's devices, under names that hold no device's index."""
    return {
        f"own {kind} {place}": _BACKENDS[kind].default_generators[index]
        for kind, own in own_devices(state).items()
        for place, index in enumerate(own["trained"] or [own["current"]])
    }


def is_named_by_index(generator_name: str) -> bool:
    return generator_name.partition(":")[0] in _BACKENDS


def on_own_devices(snapshot: Snapshot, state: Mapping[str, Any]) -> Snapshot:
    """The snapshot as if it had been saved on the devices that `state` is on."""
    kept = snapshot.internal["kept"]
    if not (saved := kept.get("own_devices")) or not (moves := _moves(saved, own_devices(state))):
        return snapshot
    internal = {**snapshot.internal, "kept": _moved(kept, moves, is_list_of_devices=False)}
    return replace(snapshot, state=_moved(dict(snapshot.state), moves), internal=internal)


def _moves(saved: Mapping[str, OwnDevices], now: Mapping[str, OwnDevices]) -> dict[str, str]:
    """The saved devices that have another index now."""
    moves: dict[str, str] = {}
    for kind, old in saved.items():
        new = now.get(kind) or {"current": 0, "trained": []}
        trained = zip(old["trained"], new["trained"], strict=False)
        pairs = {old["current"]: new["current"], **dict(trained)}
        moves |= {
            f"{kind}:{was}": f"{kind}:{index}" for was, index in pairs.items() if was != index
        }
    return moves


def _moved(tree: Any, moves: Mapping[str, str], is_list_of_devices: bool | None = None) -> Any:
    """Replace each `torch.device`. Text is replaced only in the core's own lists of devices.

    `is_list_of_devices` is None in the user's state, which has no such lists.
    """
    if isinstance(tree, torch.device):
        return torch.device(moves.get(str(tree), tree))
    if isinstance(tree, str):
        return moves.get(tree, tree) if is_list_of_devices else tree
    if type(tree) in (list, tuple):
        return type(tree)(_moved(each, moves, is_list_of_devices) for each in tree)
    if not isinstance(tree, dict):
        return tree
    copy = tree.copy()
    for key, value in tree.items():
        begins_list = is_list_of_devices is False and key in _LISTS_OF_DEVICES
        copy[key] = _moved(value, moves, begins_list or is_list_of_devices)
    return copy
