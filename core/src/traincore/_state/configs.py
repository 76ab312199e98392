"""OmegaConf containers in the state, which are stored as plain lists and dicts.

OmegaConf is never imported here: a script that has such a container has imported it.
"""

import sys
from collections.abc import Mapping
from enum import Enum
from typing import Any

from traincore._state.comparison import is_same
from traincore._state.plain_values import SCALAR_TYPES

_MAX_DEPTH = 64


def in_use() -> bool:
    return "omegaconf" in sys.modules


def is_config(value: object) -> bool:
    library = sys.modules.get("omegaconf")
    return library is not None and isinstance(value, library.DictConfig | library.ListConfig)


def made_plain(tree: Any, depth: int = 0) -> Any:
    """The tree with each container of OmegaConf converted. What holds none is not copied."""
    if not isinstance(tree, dict | list | tuple):
        return _to_plain(tree) if is_config(tree) else tree
    values = tree.values() if isinstance(tree, dict) else tree
    if depth > _MAX_DEPTH or SCALAR_TYPES.issuperset(map(type, values)):
        return tree
    plain = [made_plain(value, depth + 1) for value in values]
    if all(new is old for new, old in zip(plain, values, strict=True)):
        return tree
    return type(tree)(plain) if not isinstance(tree, dict) else _with_values(tree, plain)


def made_like(live: Any, saved: Any, *, in_place: bool) -> Any:
    """`saved`, with a container of OmegaConf wherever `live` has one. It is changed in place."""
    if is_config(live) and isinstance(saved, dict if isinstance(live, Mapping) else list):
        if is_same(saved, _to_plain(live)):
            return live
        if not in_place or sys.modules["omegaconf"].OmegaConf.is_readonly(live):
            return type(live)(saved)
        _update(live, saved)
        return live
    if isinstance(saved, dict) and isinstance(live, dict):
        for key in saved.keys() & live.keys():
            if type(saved[key]) not in SCALAR_TYPES:
                saved[key] = made_like(live[key], saved[key], in_place=in_place)
    elif type(saved) in (list, tuple) and isinstance(live, list | tuple):
        pairs = () if SCALAR_TYPES.issuperset(map(type, saved)) else zip(live, saved, strict=False)
        if items := [made_like(*pair, in_place=in_place) for pair in pairs]:
            return type(saved)([*items, *saved[len(items) :]])
    return saved


def _with_values(tree: dict[Any, Any], values: list[Any]) -> dict[Any, Any]:
    result = tree.copy()
    for key, value in zip(tree, values, strict=True):
        result[key] = value
    return result


def _to_plain(config: Any) -> Any:
    """Interpolations are resolved, but for those that read the environment, which has secrets."""
    library = sys.modules["omegaconf"]
    plain = library.OmegaConf.to_container(config, resolve=False, enum_to_str=True)
    for key in plain if isinstance(plain, dict) else range(len(plain)):
        if isinstance(plain[key], str) and "oc.env:" in plain[key]:
            continue
        try:
            value = config[key]
        except library.errors.OmegaConfBaseException:  # it is missing, or cannot be resolved
            continue
        if not isinstance(value, Enum):
            plain[key] = _to_plain(value) if is_config(value) else value
    return plain


def _update(config: Any, saved: Any) -> None:
    """Set only what differs, so that interpolations and nested containers stay."""
    now = _to_plain(config)
    if isinstance(saved, list):
        if len(now) != len(saved):
            config[:] = saved
            return
        now, saved = dict(enumerate(now)), dict(enumerate(saved))
    with sys.modules["omegaconf"].open_dict(config):
        for key in now.keys() - saved.keys():
            del config[key]
        for key, value in saved.items():
            if key not in now:
                config[key] = value
            elif not is_same(value, now[key]):
                held = config[key] if isinstance(now[key], dict | list) else None
                if (new := made_like(held, value, in_place=True)) is not held or held is None:
                    config[key] = new
