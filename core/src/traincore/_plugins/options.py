"""A plugin's options: the fields of its dataclass, checked against their types."""

import copy
import dataclasses
import math
import os
import tomllib
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from traincore._types.errors import ConfigError, suggest
from traincore._utils.messages import hide_if_secret, keep_secret, redact
from traincore._utils.secret_rules import is_secret_name

T = TypeVar("T")

_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


_REQUIRED: Any = dataclasses.MISSING


def option(
    default: T = _REQUIRED, *, help: str, at_least: float | None = None, secret: bool = False
) -> T:
    """Declare a field of a plugin's dataclass as an option. With no default, it is required.

    A `secret` is left out of the repr, and hidden in all that traincore writes or shows.
    """
    metadata = {"help": help, "at_least": at_least, "secret": secret}
    if isinstance(default, list | dict):
        return dataclasses.field(
            default_factory=lambda: copy.deepcopy(default), repr=not secret, metadata=metadata
        )
    if type(default) is str:  # a copy, which `is_default` can tell from the same text
        default = typing.cast(T, "".join(list(str(default))))
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


def is_default(plugin: object, name: str) -> bool:
    """Whether nobody set this text option, not even to its default value.

    It goes by identity, because nothing else is known of an instance that the script made.
    """
    fields = dataclasses.fields(plugin) if dataclasses.is_dataclass(plugin) else ()
    return any(
        field.name == name and "help" in field.metadata and getattr(plugin, name) is field.default
        for field in fields
    )


@dataclasses.dataclass(frozen=True)
class Setting:
    """A value for an option, and where the user gave it."""

    value: object
    source: str
    is_text: bool = False
    """The value is text from the environment, still to be parsed as the option's type."""


@dataclasses.dataclass(frozen=True)
class Option:
    """One field of a plugin's dataclass."""

    name: str
    type: Any
    default: object
    """`dataclasses.MISSING` if the option is required."""
    help: str
    at_least: float | None
    secret: bool

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING

    def accept(self, plugin: str, setting: Setting) -> object:
        """Return the setting as this option's type, or raise `ConfigError`."""
        if self.secret and isinstance(setting.value, str):
            keep_secret(setting.value)
        elif isinstance(setting.value, str):
            hide_if_secret(self.name, setting.value)  # its name leaves it to the value
        wanted = type_name(self.type)
        with suppress(TypeError, ValueError, OverflowError, RecursionError):
            value = _convert(setting.value, self.type, setting.is_text)
            if self.at_least is None or not isinstance(value, int | float):
                return value
            if value >= self.at_least:
                return value
            wanted = f"at least {self.at_least}"
        given = f"a {type(setting.value).__name__}" if self.secret else repr(setting.value)
        raise ConfigError(
            f"Option {self.name!r} of plugin {plugin!r} must be {wanted}, "
            f"but {setting.source} gives {redact(given)[:200]}."
        )


def options_of(plugin_class: type) -> dict[str, Option]:
    if not dataclasses.is_dataclass(plugin_class):
        return {}
    return {
        field.name: Option(
            name=field.name,
            type=_annotation(plugin_class, field),
            default=(
                field.default
                if field.default_factory is dataclasses.MISSING
                else field.default_factory()
            ),
            help=field.metadata.get("help", ""),
            at_least=field.metadata.get("at_least"),
            secret=field.metadata.get("secret") or is_secret_name(field.name),
        )
        for field in dataclasses.fields(plugin_class)
        if field.init
    }


def accept_settings(
    plugin: str, options: Mapping[str, Option], settings: Mapping[str, Setting]
) -> dict[str, object]:
    for name, setting in settings.items():
        if name not in options:
            raise ConfigError(
                f"Plugin {plugin!r} has no option {name!r}, which {setting.source} sets."
                f"{suggest(str(name), options)} Its options are: {', '.join(options) or 'none'}."
            )
    return {name: options[name].accept(plugin, setting) for name, setting in settings.items()}


def type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return " | ".join(map(repr, arguments))
    if origin in (Union, UnionType):
        return " | ".join(map(type_name, arguments))
    if origin is not None and arguments:
        return f"{origin.__name__}[{', '.join(map(type_name, arguments))}]"
    special = {NoneType: "None", Ellipsis: "..."}
    return str(
        next((name for key, name in special.items() if key is annotation), None)
        or getattr(annotation, "__name__", annotation)
    )


def _annotation(plugin_class: type, field: dataclasses.Field[Any]) -> Any:
    # One field at a time: another's type may be imported for type checkers only.
    owner = next(
        base for base in plugin_class.__mro__ if field.name in getattr(base, "__annotations__", ())
    )
    holder = type("Holder", (), {"__annotations__": {"it": field.type}})
    holder.__module__ = owner.__module__
    try:
        return typing.get_type_hints(holder)["it"]
    except NameError:
        return Any


def _convert(value: Any, annotation: Any, is_text: bool) -> object:
    """Raises `TypeError` or `ValueError` if the value is not of that type."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return _convert_to_any_of(value, arguments, is_text)
    if origin is Literal:
        for choice in arguments:
            if str(choice) == value if is_text else (choice, type(choice)) == (value, type(value)):
                return choice
        raise ValueError
    if origin in (list, tuple, Sequence):
        return _convert_sequence(value, origin, arguments, is_text)
    if origin in (dict, Mapping):
        table = _toml_value(value) if is_text else value
        if not isinstance(table, Mapping):
            raise TypeError
        keys, items = arguments or (Any, Any)
        return {_convert(k, keys, False): _convert(v, items, False) for k, v in table.items()}
    if origin in _SCALARS:
        return _SCALARS[origin](value, is_text)
    if origin is not Any and isinstance(origin, type) and not isinstance(value, origin):
        raise TypeError
    return value


def _convert_to_any_of(value: Any, choices: Sequence[Any], is_text: bool) -> object:
    # TOML and the environment have no None, so "none" and empty text stand for it.
    spells_none = isinstance(value, str) and value.strip().lower() in ("", "none")
    takes_text = str in choices and not is_text
    if NoneType in choices and (value is None or (spells_none and not takes_text)):
        return None
    for choice in choices:
        with suppress(TypeError, ValueError):
            return _convert(value, choice, is_text)
    raise TypeError


def _convert_sequence(value: Any, origin: type, arguments: Sequence[Any], is_text: bool) -> object:
    if is_text and value.lstrip().startswith("["):
        value, is_text = _toml_value(value), False
    elif is_text:
        value = [item.strip() for item in value.split(",") if item.strip()]
    if not isinstance(value, list | tuple):
        raise TypeError
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        kinds = arguments
    else:
        kinds = [arguments[0] if arguments else Any] * len(value)
    items = [_convert(item, kind, is_text) for item, kind in zip(value, kinds, strict=True)]
    return items if origin is list else tuple(items)


def _toml_value(text: str) -> object:
    return tomllib.loads(f"value = {text}")["value"]


def _to_bool(value: Any, is_text: bool) -> bool:
    truth = _TRUTH.get(value.strip().lower()) if is_text else value
    if not isinstance(truth, bool):
        raise TypeError
    return truth


def _to_int(value: Any, is_text: bool) -> int:
    if is_text:
        with suppress(ValueError):
            return int(value)
    number = _to_float(value, is_text)  # people write 1e4
    if not number.is_integer():
        raise ValueError
    return int(number if is_text else value)


def _to_float(value: Any, is_text: bool) -> float:
    if isinstance(value, bool) or not (is_text or hasattr(value, "__float__")):
        raise TypeError
    if math.isnan(number := float(value)):
        raise ValueError
    return number


def _to_path(value: Any, is_text: bool) -> Path:
    return Path(os.fspath(value))


_SCALARS: dict[Any, Callable[[Any, bool], object]] = {
    bool: _to_bool,
    int: _to_int,
    float: _to_float,
    Path: _to_path,
}
