"""An optimizer's parameter groups, saved by parameter name and rebuilt as they were.

torch matches saved state to parameters by position. Once the live groups hold the same parameters
in the same order as the saved ones, its own `load_state_dict` does the right thing.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from traincore._state.optimizers import wrapping_chain

Groups = list[list[torch.Tensor]]
Layout = Mapping[str, Any]
"""`names` by group, with None for a parameter that is in no entry of the state. If the run has
changed the groups, `removed` names the parameters that it took out."""


def groups_of(optimizer: Any) -> Groups:
    return [list(group["params"]) for group in optimizer.param_groups]


def layout_of(
    optimizer: Any, at_entry: Groups, names: Mapping[int, str], *, was_changed: bool
) -> dict[str, Any]:
    """`was_changed` says that an earlier attempt had changed the groups."""
    before, now = _ids(at_entry), _ids(groups_of(optimizer))
    layout: dict[str, Any] = {"names": [list(map(names.get, group)) for group in now]}
    if was_changed or (before != now and _partition(before) != _partition(now)):
        kept = set().union(*now)
        layout["removed"] = [names.get(p) for group in before for p in group if p not in kept]
    return layout


def match(optimizer: Any, layout: Layout, tensors: Mapping[str, torch.Tensor]) -> Groups:
    """The live parameters in the saved arrangement. Those with no name are matched in order.

    Raises `ValueError` if the script has given the optimizer other parameters than before.
    """
    live = groups_of(optimizer)
    named = {id(tensors[name]) for group in layout["names"] for name in group if name in tensors}
    removed = layout.get("removed", [])
    gone = {id(tensors[name]) for name in removed if name in tensors}
    others = [p for group in live for p in group if id(p) not in named and id(p) not in gone]
    unknown = [name for group in layout["names"] for name in group if name not in tensors]
    spare = len(others) - len(unknown)
    if spare < 0:
        raise ValueError(
            f"it trained {len(unknown)} parameter(s) that are in no entry of state, "
            f"but has {len(others)} such now"
        )
    if spare > sum(name not in tensors for name in removed):
        raise ValueError(f"{_list(others, tensors)} was not among the parameters that it trained")
    in_order = iter(others)
    wanted = [[tensors[n] if n in tensors else next(in_order) for n in g] for g in layout["names"]]
    if "removed" not in layout and _partition(_ids(wanted)) != _partition(_ids(live)):
        same = _partition(_ids(live))
        moved = [p for group in wanted if frozenset(map(id, group)) not in same for p in group]
        raise ValueError(f"its parameter groups are not as saved, at {_list(moved, tensors)}")
    return wanted


def fits(optimizer: Any, layout: Layout, tensors: Mapping[str, torch.Tensor]) -> bool:
    try:
        match(optimizer, layout, tensors)
    except ValueError:
        return False
    return True


def is_as_saved(optimizer: Any, layout: Layout, tensors: Mapping[str, torch.Tensor]) -> bool:
    if not fits(optimizer, layout, tensors):
        return False
    return _ids(groups_of(optimizer)) == _ids(match(optimizer, layout, tensors))


def arrange(optimizer: Any, wanted: Groups) -> None:
    """Add, remove and reorder groups and parameters. Loading then sets the groups' options."""
    if _ids(groups_of(optimizer)) == _ids(wanted):
        return
    unused = list(optimizer.param_groups)
    template = dict(unused[0]) if unused else {}
    groups = [_take_group(unused, parameters) for parameters in wanted]
    # The lists change in place, because wrappers and L-BFGS keep references to them.
    optimizer.param_groups[:] = [group for group in groups if group is not None]
    for group, parameters in zip(groups, wanted, strict=True):
        if group is not None:
            group["params"][:] = parameters
    for index, (group, parameters) in enumerate(zip(groups, wanted, strict=True)):
        if group is None:
            options = {k: v.clone() if torch.is_tensor(v) else v for k, v in template.items()}
            optimizer.add_param_group(options | {"params": parameters})
            optimizer.param_groups.insert(index, optimizer.param_groups.pop())


def ignore_repeated_additions(optimizer: Any, at_entry: Groups) -> Callable[[], None]:
    """Let the script add each restored group once more, to no effect. Returns how to end that."""
    restored = _members(groups_of(optimizer)) - _members(at_entry)

    def shadow(layer: Any) -> Callable[[], None]:
        original, own = layer.add_param_group, vars(layer).get("add_param_group")

        def add_param_group(param_group: dict[str, Any]) -> Any:
            given = param_group["params"]
            param_group["params"] = given = [given] if torch.is_tensor(given) else list(given)
            ids = {id(each[1] if isinstance(each, tuple) else each) for each in given}
            if not ids or not ids <= restored & _members(groups_of(optimizer)):
                return original(param_group)
            restored.difference_update(ids)
            return None

        vars(layer)["add_param_group"] = add_param_group
        if own is not None:
            return lambda: vars(layer).update(add_param_group=own)
        return lambda: vars(layer).pop("add_param_group", None)

    layers = wrapping_chain(optimizer) if restored else []
    undos = [shadow(layer) for layer in layers if hasattr(layer, "add_param_group")]

    def end() -> None:
        while undos:
            undos.pop()()

    return end


def _take_group(unused: list[dict[str, Any]], parameters: list[Any]) -> dict[str, Any] | None:
    """Remove and return the group that shares a parameter with these, or is as empty."""
    ids = set(map(id, parameters))
    for index, group in enumerate(unused):
        if not ids.isdisjoint(map(id, group["params"])) or not (ids or group["params"]):
            return unused.pop(index)
    return None


def _ids(groups: Groups) -> list[list[int]]:
    return [list(map(id, group)) for group in groups]


def _members(groups: Groups) -> set[int]:
    return {id(parameter) for group in groups for parameter in group}


def _partition(ids: list[list[int]]) -> Counter[frozenset[int]]:
    return Counter(map(frozenset, ids))


def _list(parameters: list[torch.Tensor], tensors: Mapping[str, torch.Tensor]) -> str:
    names = {id(tensor): name for name, tensor in tensors.items()}
    shown = [names.get(id(each), "a tensor outside state") for each in parameters[:3]]
    return ", ".join(shown or ["an empty group"]) + (" and more" if len(parameters) > 3 else "")
