"""Hyperparameters as plain, nested JSON values with no secrets among them."""

import dataclasses
import glob
import math
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any

from traincore._folder.command import without_secrets
from traincore._types.errors import ConfigError
from traincore._utils.messages import HIDDEN, hide_if_secret, redact

_MAX_DEPTH = 32
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # in a repr; it would look like a change on each resume


def plain_hparams(hparams: object) -> dict[str, Any]:
    """Convert a mapping, dataclass or namespace. What JSON cannot hold becomes text."""
    if hparams is None:
        return {}
    if _fields(hparams) is None:
        raise ConfigError(
            f"hparams is a {type(hparams).__name__}. "
            "Pass a mapping, a dataclass instance or an argparse.Namespace."
        )
    # The first pass teaches `redact` each secret, so that the second also hides copies of it.
    _plain(hparams, "", 0)
    plain: dict[str, Any] = _plain(hparams, "", 0)
    return plain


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


def _fields(value: object) -> Mapping[Any, Any] | None:
    """The named parts of a mapping, a namespace or a dataclass. None for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _plain(value: Any, name: str, depth: int) -> Any:
    """Convert one value. `name` is its dotted name, which tells whether it is a secret."""
    if depth > _MAX_DEPTH:
        key = name.rpartition(".")[2]
        raise ConfigError(f"hparams nest deeper than {_MAX_DEPTH} at {key!r}. Remove the cycle.")
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "tolist") and not isinstance(value, type):  # arrays and tensors
        value = value.tolist()
    if value is None or isinstance(value, int):
        return hide_if_secret(name, value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if (fields := _fields(value)) is not None:
        within = f"{name}." if name else ""
        return {_text(k): _plain(v, f"{within}{k}", depth + 1) for k, v in fields.items()}
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes):
        items = sorted(value, key=repr) if isinstance(value, Set) else value
        if _is_command_line(items):
            items = without_secrets(["", *items])[1:]
        return [_plain(item, name, depth + 1) for item in items]
    return _text(hide_if_secret(name, value))


def _is_command_line(items: Sequence[Any]) -> bool:
    return all(isinstance(it, str) for it in items) and any(it.startswith("--") for it in items)


def _text(value: object) -> str:
    """The value as text that is valid UTF-8, with no secret and no memory address."""
    text = value if isinstance(value, str) else _ADDRESS.sub("", str(value))
    return redact(text).encode(errors="backslashreplace").decode()
