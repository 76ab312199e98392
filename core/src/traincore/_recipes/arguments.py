"""Checks that turn a bad argument into a message that names it."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from torch.utils.data import DataLoader

from traincore._run.run import Run
from traincore._types.errors import ConfigError


def check_kind(name: str, value: object, kind: Any, described: str) -> None:
    if not isinstance(value, kind):
        raise ConfigError(f"{name} must be {described}, but it is a {type(value).__name__}.")


def check_run(run: object) -> None:
    check_kind("run", run, Run, "a traincore.Run")


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, but it is {value!r}.")


def check_positive(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < below:
        bound = "" if below == math.inf else f" and below {below}"
        raise ConfigError(f"{name} must be a number above 0{bound}, but it is {value!r}.")


def check_loader(name: str, loader: Any) -> None:
    if not hasattr(loader, "__getitem__"):
        check_kind(name, loader, Iterable, "an iterable of batches")
    is_empty = False
    if isinstance(loader, DataLoader | Sequence):  # other loaders may give 0 for an unknown length
        with suppress(TypeError):
            is_empty = len(loader) == 0
    if is_empty:
        raise no_batches(name)


def no_batches(name: str) -> ConfigError:
    """The error for a loader that turned out to be empty."""
    return ConfigError(
        f"{name} gave no batches. Check that its dataset has samples, a whole batch of them if "
        "drop_last is set, and that it is not an iterator that was used up."
    )
