"""The arguments of `Run` and of its methods, checked."""

import operator
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from traincore._folder.hparams import plain_hparams
from traincore._types.errors import ConfigError

_ON_CHANGE = ("warn", "error", "apply")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a `Run` was asked for. Its docstring explains each field."""

    folder: Path
    hparams: dict[str, Any]
    resume: str | os.PathLike[str]
    on_change: str
    max_steps: int | None
    grace: float
    close_timeout: float
    rank_timeout: float
    strict: bool

    @classmethod
    def checked(cls, arguments: Mapping[str, Any], hparams: object) -> Self:
        """Raises `ConfigError` for an argument of the wrong type or range."""
        max_steps, on_change = arguments["max_steps"], arguments["on_change"]
        if on_change not in _ON_CHANGE:
            raise ConfigError(
                f'on_change must be "warn", "error" or "apply", but it is {on_change!r}.'
            )
        return cls(
            folder=Path(_check_path("folder", arguments["folder"])).expanduser().absolute(),
            resume=_check_path("resume", arguments["resume"]),
            on_change=on_change,
            max_steps=None if max_steps is None else check_count("max_steps", max_steps, 0),
            grace=check_seconds("grace", arguments["grace"]),
            close_timeout=check_seconds("close_timeout", arguments["close_timeout"]),
            rank_timeout=check_seconds("rank_timeout", arguments["rank_timeout"]),
            strict=arguments["strict"],
            hparams=plain_hparams(hparams),
        )


def check_count(name: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        is_whole_float = isinstance(value, float) and value.is_integer()  # as in 1e5
        count = int(value) if is_whole_float else operator.index(value)
        if count >= least and not isinstance(value, bool):
            return count
    raise ConfigError(f"{name} must be a whole number, {least} or more, but it is {value!r}.")


def check_seconds(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not value >= 0:
        raise ConfigError(f"{name} must be a number of seconds, 0 or more, but it is {value!r}.")
    return value


def _check_path(name: str, value: object) -> str | os.PathLike[str]:
    if not isinstance(value, str | os.PathLike) or value == "":
        choices = '"auto", "never", "must", "restart" or a path' if name == "resume" else "a path"
        raise ConfigError(f"{name} must be {choices}, but it is {value!r}.")
    return value
