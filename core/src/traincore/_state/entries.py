"""A set of named things with state: checking, capturing and restoring them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from traincore._state import generators, modules
from traincore._state.generators import GENERATOR_TYPES
from traincore._state.trees import InPlace, copy_tree, devices_in
from traincore._types.errors import StateError
from traincore._utils.messages import describe

_MISFITS_SHOWN = 20


def has_state_dict(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def check_entries(state: object) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise StateError(
            f"state is a {type(state).__name__}. Pass a mapping, such as {{'model': model}}."
        )
    for name, thing in state.items():
        if not isinstance(name, str) or not name:
            raise StateError(f"state has the key {name!r}. Its keys must be names.")
        if not (has_state_dict(thing) or isinstance(thing, (dict, *GENERATOR_TYPES))):
            raise StateError(
                f"state[{name!r}] is a {type(thing).__name__}, which cannot be restored in place. "
                "Put it in a plain dict, or give it state_dict and load_state_dict."
            )
    return dict(state)


def capture(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Each entry's contents. The tensors are the live ones."""
    contents = {}
    for name, thing in entries.items():
        try:
            contents[name] = _contents(thing)
        except Exception as error:
            raise StateError(
                f"{name!r} cannot be saved: its state_dict raises {describe(error)}"
            ) from error
    return contents


def devices_of(entries: Mapping[str, Any], contents: Mapping[str, Any]) -> dict[str, list[str]]:
    """Where the tensors are that a restore may have to make anew."""
    loose = (name for name, thing in entries.items() if not _places_its_tensors(thing))
    return {name: devices for name in loose if (devices := devices_in(contents[name]))}


def restore(
    entries: Mapping[str, Any],
    saved: Mapping[str, Any],
    devices: Mapping[str, list[str]],
    source: object,
    rest: Mapping[str, Any] | None = None,
) -> None:
    """Load what was saved under each entry's name. Nothing keeps a reference to `saved`."""
    problems = [f"{name} is missing from the checkpoint" for name in entries if name not in saved]
    for name in entries.keys() & saved.keys():
        if isinstance(entries[name], nn.Module):
            problems += [f"{name}: {each}" for each in modules.misfits(entries[name], saved[name])]
    refuse_misfits(problems, source)
    in_place = InPlace()
    # Plain dicts come last, because they may hold the others' tensors.
    has_dicts = any(map(_is_plain_dict, entries.values()))
    for name, thing in sorted(entries.items(), key=lambda entry: _is_plain_dict(entry[1])):
        try:
            _load(thing, saved[name], devices.get(name), in_place)
        except Exception as error:
            refuse_misfits([f"{name}: {describe(error)}"], source)
        if has_dicts and has_state_dict(thing):
            in_place.note_restored(_contents(thing), saved[name])


def refuse_misfits(problems: list[str], source: object) -> None:
    if problems:
        shown = problems[:_MISFITS_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"and {len(problems) - len(shown)} more")
        raise StateError(
            f"The state does not fit {source}:\n  " + "\n  ".join(shown) + "\n"
            "Build the state as it was saved, or start a run in another folder."
        )


def _is_plain_dict(thing: object) -> bool:
    return isinstance(thing, dict) and not has_state_dict(thing)


def _places_its_tensors(thing: object) -> bool:
    return isinstance(thing, nn.Module) or hasattr(thing, "param_groups")


def _contents(thing: Any) -> Any:
    if isinstance(thing, nn.Module):
        return modules.bare_state(thing)
    if has_state_dict(thing):
        return thing.state_dict()
    return dict(thing) if isinstance(thing, dict) else generators.get_state(thing)


def _load(thing: Any, saved: Any, devices: list[str] | None, in_place: InPlace) -> None:
    if isinstance(thing, nn.Module):
        extras = {k: copy_tree(v) for k, v in saved.items() if k.endswith("_extra_state")}
        modules.load_bare_state(thing, saved | extras)
        thing.zero_grad()  # a notebook's model may hold those of a step that was cut short
    elif isinstance(thing, torch.optim.Optimizer):
        _load_optimizer(thing, copy_tree(saved))
    elif has_state_dict(thing):
        thing.load_state_dict(copy_tree(saved, devices))
    elif isinstance(thing, dict):
        in_place.restore_dict(thing, saved, copy_tree(saved, devices))
    else:
        generators.set_state(thing, saved)


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: Any) -> None:
    before = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(saved)
    for old, group in zip(before, optimizer.param_groups, strict=True):
        for key, value in group.items():  # such as a learning rate on the GPU, which stays there
            if isinstance(value, torch.Tensor) and isinstance(old.get(key), torch.Tensor):
                group[key] = old[key].copy_(value)
    optimizer.zero_grad()
    vars(optimizer)["_opt_called"] = True  # or a scheduler warns that it has never stepped
