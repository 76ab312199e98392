"""The entries of a state: which things may be one, and capturing and loading their contents."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

from traincore._state import (
    configs,
    generators,
    metrics,
    modules,
    optimizers,
    param_groups,
    pruning,
    row_shards,
    schedulers,
    tensor_flags,
    zero,
)
from traincore._state.generators import GENERATOR_TYPES
from traincore._state.in_place import InPlace
from traincore._state.trees import copy_tree, devices_in, is_distributed
from traincore._state.views import named_tensors as named_tensors
from traincore._state.views import view_of
from traincore._types.errors import StateError
from traincore._utils.messages import describe

LOADING_DETAILS = ("dtypes", "parameter_dtypes", "functions", "metrics", "pruned")
"""The keys of `rest` that loading an entry needs. Each holds a mapping by the entry's name."""

_MISFITS_SHOWN = 20
_ARRAY_TYPES = (torch.Tensor, np.ndarray)
_LOADER_LIBRARIES = ("accelerate", "datasets", "torchdata")


def has_state_dict(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def is_loader(thing: object) -> bool:
    """Whether it yields data. The `state_dict` of such a thing may start an iteration."""
    if isinstance(thing, DataLoader | IterableDataset | Sampler):
        return True
    libraries = {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}
    return hasattr(thing, "__iter__") and not libraries.isdisjoint(_LOADER_LIBRARIES)


def check_entries(state: object) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise StateError(
            f"state is a {type(state).__name__}. Pass a mapping, such as {{'model': model}}."
        )
    for name, thing in state.items():
        if not isinstance(name, str) or not name:
            raise StateError(f"state has the key {name!r}. Its keys must be names.")
        if isinstance(thing, np.ndarray) and not thing.flags.writeable:
            raise StateError(f"state[{name!r}] is a read-only array. Pass a copy of it.")
        if isinstance(thing, (dict, *_ARRAY_TYPES, *GENERATOR_TYPES)) or configs.is_config(thing):
            continue
        if not has_state_dict(thing):
            raise StateError(
                f"state[{name!r}] is a {type(thing).__name__}, which cannot be restored in place. "
                "Put it in a plain dict, or give it state_dict and load_state_dict."
            )
    return dict(state)


def capture(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Each entry's contents. The tensors are the live ones."""
    contents, errors = {}, {}
    for name, thing in entries.items():
        try:
            contents[name] = contents_of(thing)
        except Exception as error:
            errors[name] = error  # other ranks may wait in the `state_dict` of a later entry
    for name, cause in errors.items():
        message = f"{name!r} cannot be saved: its state_dict raises {describe(cause)}"
        raise StateError(message) from cause
    return contents


def contents_of(thing: Any) -> Any:
    if isinstance(thing, nn.Module):
        return modules.bare_state(thing)
    if isinstance(thing, _ARRAY_TYPES):
        return thing.detach() if isinstance(thing, torch.Tensor) else np.asarray(thing)
    if configs.is_config(thing):
        return configs.made_plain(thing)
    if zero.is_zero(thing):
        contents = zero.local_state(thing)
    elif has_state_dict(thing):
        is_scheduler = schedulers.is_scheduler(thing)
        contents = schedulers.capture(thing) if is_scheduler else thing.state_dict()
        if is_distributed() and not optimizers.is_optimizer(thing):
            contents = row_shards.as_rows(contents)
    elif isinstance(thing, dict):
        contents = dict(thing)
    else:
        return generators.get_state(thing)
    if not configs.in_use():
        return contents
    if _has_groups(thing, contents):  # its per-parameter state is long, and holds no config
        return contents | {"param_groups": configs.made_plain(contents["param_groups"])}
    return configs.made_plain(contents)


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
    whole_state: Mapping[str, Any] | None = None,
) -> list[tuple[str, str]]:
    """Load what was saved under each entry's name. Nothing keeps a reference to `saved`.

    `rest` is what `StateRegistry.capture` gave beside the contents. The optimizers' parameters are
    looked up in `whole_state`, if `entries` is only a part of it. Returns the entry and prefix of
    each torchmetrics object that could not be restored.
    """
    rest = rest or {}
    groups = _check_fit(entries, saved, source, rest, whole_state or entries)
    in_place, failed = InPlace(), []
    has_dicts = any(map(_is_plain_dict, entries.values()))
    for name, thing in sorted(entries.items(), key=lambda entry: _load_order(entry[1])):
        own = {key: rest[key][name] for key in LOADING_DETAILS if name in rest.get(key, ())}
        try:
            if name in groups:
                param_groups.arrange(thing, groups[name])
            _load(thing, saved[name], devices.get(name), own, in_place)
            if "metrics" in own and isinstance(thing, nn.Module):
                failed += [(name, prefix) for prefix in metrics.restore(thing, own["metrics"])]
        except Exception as error:
            refuse_misfits([f"{name}: {describe(error)}"], source)
        # Another rank may have a dict that this one lacks, and then calls `state_dict` here.
        is_needed = has_dicts or (is_distributed() and not is_loader(thing))
        if is_needed and (has_state_dict(thing) or isinstance(thing, torch.Tensor)):
            in_place.note_restored(contents_of(thing), saved[name])
    return failed


def refuse_misfits(problems: list[str], source: object) -> None:
    if problems:
        shown = problems[:_MISFITS_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"and {len(problems) - len(shown)} more")
        raise StateError(
            f"The state does not fit {source}:\n  " + "\n  ".join(shown) + "\n"
            "Build the state as it was saved, or start a run in another folder."
        )


def _check_fit(
    entries: Mapping[str, Any],
    saved: Mapping[str, Any],
    source: object,
    rest: Mapping[str, Any],
    whole_state: Mapping[str, Any],
) -> dict[str, param_groups.Groups]:
    """Raise before anything is loaded. Returns the groups that each optimizer is to have."""
    problems = [f"{name} is missing from the checkpoint" for name in entries if name not in saved]
    for name, keys in rest.get("pruned", {}).items():
        if isinstance(entries.get(name), nn.Module):
            pruning.add_masks(modules.layers_in(entries[name]), keys)
    for name, thing in entries.items():
        if name in saved and isinstance(thing, (nn.Module, *_ARRAY_TYPES)):
            problems += [f"{name}: {each}" for each in _misfits(thing, saved[name])]
    layouts = rest.get("groups", {})
    names = [name for name in layouts if optimizers.is_optimizer(entries.get(name))]
    # This comes second: a sharded model shows its trained parameters only after `state_dict`.
    tensors, groups = named_tensors(whole_state) if names else {}, {}
    for name in names:
        try:
            groups[name] = param_groups.match(entries[name], layouts[name], tensors)
        except ValueError as error:
            problems.append(f"{name}: {describe(error)}")
    refuse_misfits(problems, source)
    return groups


def _misfits(live: Any, saved: Any) -> list[str]:
    if isinstance(live, nn.Module):
        return modules.misfits(live, saved)
    kind = torch.Tensor if isinstance(live, torch.Tensor) else np.ndarray
    if not isinstance(saved, kind):
        return [f"the checkpoint holds no {kind.__name__} here"]
    shape, saved_shape = tuple(live.shape), tuple(saved.shape)
    return [] if shape == saved_shape else [f"it has shape {shape}, but {saved_shape} was saved"]


def _load_order(thing: object) -> int:
    """Optimizers need their parameters' dtypes, and a plain dict may hold any other's tensors."""
    return 0 if isinstance(thing, nn.Module | torch.Tensor) else 2 if _is_plain_dict(thing) else 1


def _load(
    thing: Any, saved: Any, devices: list[str] | None, own: Mapping[str, Any], in_place: InPlace
) -> None:
    if dtypes := own.get("dtypes"):
        view = view_of(thing)
        tensor_flags.set_dtypes(view.parameters | view.buffers, dtypes)
    if isinstance(thing, nn.Module):
        extras = {k: copy_tree(v) for k, v in saved.items() if k.endswith("_extra_state")}
        modules.load_bare_state(thing, saved | extras)
        thing.zero_grad()  # a notebook's model may hold those of a step that was cut short
    elif isinstance(thing, torch.Tensor):
        with torch.inference_mode(thing.is_inference()), torch.no_grad():
            thing.copy_(saved).grad = None
    elif isinstance(thing, np.ndarray):
        thing[...] = saved
    elif configs.is_config(thing):
        configs.made_like(thing, copy_tree(saved), in_place=True)
    elif has_state_dict(thing):
        _load_state_dict(thing, copy_tree(saved, devices), own)
    elif isinstance(thing, dict):
        in_place.restore_dict(thing, saved, copy_tree(saved, devices))
    else:
        generators.set_state(thing, saved)


def _load_state_dict(thing: Any, saved: Any, own: Mapping[str, Any]) -> None:
    if optimizers.is_optimizer(thing):
        if configs.in_use() and _has_groups(thing, saved):
            groups = configs.made_like(thing.param_groups, saved["param_groups"], in_place=False)
            saved["param_groups"] = groups
        optimizers.load(thing, saved, own.get("parameter_dtypes"))
        return
    is_scheduler = schedulers.is_scheduler(thing)
    if is_scheduler and "functions" in own:
        schedulers.restore_functions(thing, own["functions"])
    if configs.in_use() and not is_loader(thing):
        saved = configs.made_like(thing.state_dict(), saved, in_place=False)
    if is_distributed() and not (is_scheduler or is_loader(thing)):
        saved = row_shards.from_rows(thing, saved)
    thing.load_state_dict(schedulers.with_live_objects(thing, saved) if is_scheduler else saved)


def _has_groups(thing: object, contents: Any) -> bool:
    is_optimizer = optimizers.is_optimizer(thing)
    return is_optimizer and isinstance(contents, dict) and "param_groups" in contents


def _is_plain_dict(thing: object) -> bool:
    return isinstance(thing, dict) and not has_state_dict(thing)


def _places_its_tensors(thing: object) -> bool:
    return isinstance(thing, nn.Module | torch.Tensor) or hasattr(thing, "param_groups")
