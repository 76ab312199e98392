"""Hyperparameters as plain, nested JSON values with no secrets among them."""

import dataclasses
import glob
import math
import re
import sys
from argparse import Namespace
from collections import UserString
from collections.abc import Callable, Mapping, Sequence, Set
from enum import Enum
from fnmatch import fnmatchcase
from operator import getitem
from types import SimpleNamespace
from typing import Any, cast

from traincore._folder.command import without_secrets
from traincore._folder.interpolations import config_parts, is_config
from traincore._types.errors import ConfigError
from traincore._utils.messages import HIDDEN, hide_if_secret, redact

_MAX_DEPTH = 32
_LONGEST_RANGE = 100_000  # a longer one stays text, as its items might not fit in memory
_LARGEST_INTEGER = 10**4300  # Python writes and reads no more digits
_CUT = "..."
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # in a repr; it would look like a change on each resume


def plain_hparams(hparams: object) -> dict[str, Any]:
    """Convert a mapping, dataclass or namespace to what a `Run` stores, with secrets hidden.

    What JSON cannot hold becomes text. No value raises an error, since hparams only describe a run.
    """
    if hparams is None:
        return {}
    if not _has_fields(hparams):
        raise ConfigError(
            f"hparams is a {type(hparams).__name__}. "
            "Pass a mapping, a dataclass instance or an argparse.Namespace."
        )
    # The first pass teaches `redact` each secret, so that the second also hides copies of it.
    _plain(hparams, "", ())
    plain = _plain(hparams, "", ())
    return plain if isinstance(plain, dict) else {}  # a mapping whose keys cannot be read


def flatten_hparams(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested hparams to one level, with names such as `optimizer.lr`."""
    flat: dict[str, Any] = {}
    for name, value in hparams.items():
        if isinstance(value, Mapping) and value:
            flat |= {f"{name}.{inner}": leaf for inner, leaf in flatten_hparams(value).items()}
        else:
            flat[name] = value
    return flat


def hparam_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A line for each hparam that differs, such as `lr: 0.1 -> 0.2`."""
    old, new = ({k: repr(v) for k, v in flatten_hparams(h).items()} for h in (before, now))
    return [
        f"{name}: {old.get(name, 'not set')} -> {new.get(name, 'not set')}"
        for name in old | new
        if name not in old or name not in new or not _may_be_equal(old[name], new[name])
    ]


def _may_be_equal(old: str, new: str) -> bool:
    """Compare two reprs. One attempt may have hidden text that the other shows."""
    if HIDDEN not in old + new or "None" in (old, new):
        return old == new
    return fnmatchcase(new, _as_glob(old)) or fnmatchcase(old, _as_glob(new))


def _as_glob(text: str) -> str:
    """A pattern in which each hidden part matches anything."""
    return "*".join(map(glob.escape, text.replace(repr(HIDDEN), HIDDEN).split(HIDDEN)))


def _has_fields(value: object) -> bool:
    is_dataclass = dataclasses.is_dataclass(type(value))
    return is_dataclass or isinstance(value, Mapping | Namespace | SimpleNamespace)


def _fields(value: Any, name: str) -> dict[Any, Any]:
    """The named parts of a mapping, a namespace or a dataclass."""
    if is_config(value):
        return config_parts(value, name)
    if isinstance(value, Mapping):
        return {key: _part(value, key, getitem) for key in value}
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    return {field.name: _part(value, field.name, getattr) for field in dataclasses.fields(value)}


def _part(container: Any, key: Any, get: Callable[[Any, Any], Any]) -> Any:
    try:
        return get(container, key)
    except Exception as error:
        return f"<{type(error).__name__}>"


def _plain(value: Any, name: str, parents: tuple[object, ...]) -> Any:
    """Convert one value. `name` is its dotted name, which tells whether it is a secret."""
    if any(value is parent for parent in parents):
        return _CUT
    try:
        return _convert(value, name, parents)
    except Exception:  # a user's object may raise anything, even from `__str__`
        return f"<{type(value).__name__}>"


def _convert(value: Any, name: str, parents: tuple[object, ...]) -> Any:
    if isinstance(value, Enum):
        return value.name
    parents = (*parents, value)
    if hasattr(type(value), "tolist"):  # arrays and tensors
        value = value.tolist()
    if isinstance(value, int) and abs(value) >= _LARGEST_INTEGER:
        return f"<int of {value.bit_length()} bits>"
    if value is None or isinstance(value, int):
        return hide_if_secret(name, value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if not _has_fields(value) and not _has_items(value):
        return _text(hide_if_secret(name, value))
    if len(parents) > _MAX_DEPTH and value:
        return _CUT
    if _has_fields(value):
        within = f"{name}." if name else ""
        fields = _fields(value, name)
        return {_text(k): _plain(v, f"{within}{k}", parents) for k, v in fields.items()}
    return [_plain(item, name, parents) for item in _items(value, name)]


def _has_items(value: object) -> bool:
    if isinstance(value, range):
        return not value[_LONGEST_RANGE:]
    return isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | UserString)


def _items(value: Sequence[Any] | Set[Any], name: str) -> Sequence[Any]:
    if isinstance(value, Set):
        items = sorted(value, key=repr)
    elif is_config(value):
        items = list(config_parts(value, name).values())
    else:
        items = [_part(value, index, getitem) for index in range(len(value))]
    return without_secrets(["", *items])[1:] if _is_command_line(items) else items


def _is_command_line(items: Sequence[Any]) -> bool:
    return all(isinstance(it, str) for it in items) and any(it.startswith("--") for it in items)


def _text(value: object) -> str:
    """The value as text that is valid UTF-8, with no secret and no memory address."""
    if isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        # Its own text follows the terminal's width, so it would look like a change on a resume.
        limits = {"max_rows": 60, "min_rows": 10, "max_cols": 20, "max_colwidth": 50}
        value = cast(Any, value).to_string(**limits, show_dimensions="truncate")
    text = value if isinstance(value, str) else _ADDRESS.sub("", str(value))
    return redact(text).encode(errors="backslashreplace").decode()
