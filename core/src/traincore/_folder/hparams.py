"""Hyperparameters as plain, nested JSON values with no secrets among them."""

import dataclasses
import math
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from types import SimpleNamespace
from typing import Any

from traincore._types.errors import ConfigError
from traincore._utils.messages import HIDDEN, is_secret_name, keep_secret, redact

_MAX_DEPTH = 32
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # differs in each process, so it would look changed


def plain_hparams(hparams: object) -> dict[str, Any]:
    """Convert a mapping, dataclass or namespace. What JSON cannot hold becomes text."""
    if hparams is None:
        return {}
    if _fields(hparams) is None:
        raise ConfigError(
            f"hparams is a {type(hparams).__name__}. "
            "Pass a mapping, a dataclass instance or an argparse.Namespace."
        )
    _plain(hparams, "", 0)  # learns each secret, so that the second pass hides it everywhere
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
    old, new = ({k: repr(v) for k, v in flatten_hparams(h).items()} for h in (before, now))
    return [
        f"{name}: {old.get(name, 'not set')} -> {new.get(name, 'not set')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _fields(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _plain(value: Any, name: str, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ConfigError(f"hparams nest deeper than {_MAX_DEPTH} at {name!r}. Remove the cycle.")
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "tolist") and not isinstance(value, type):  # arrays and tensors
        value = value.tolist()
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if (fields := _fields(value)) is not None:
        within = f"{name}." if is_secret_name(name) else ""
        return {_text(k): _plain(v, f"{within}{k}", depth + 1) for k, v in fields.items()}
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes):
        items = sorted(value, key=repr) if isinstance(value, Set) else value
        return [_plain(item, name, depth + 1) for item in items]
    if value != "" and any(is_secret_name(part) for part in (name, *name.split("."))):
        keep_secret(str(value), guessed=True)
        return HIDDEN
    return _text(value)


def _text(value: object) -> str:
    text = value if isinstance(value, str) else _ADDRESS.sub("", str(value))
    return redact(text).encode(errors="backslashreplace").decode()
