"""Turning the names that a user typed into metrics that exist."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from traincore import ConfigError
from traincore_console._metrics import matches
from traincore_console._text import printable


def metrics_named(pattern: str, known: Iterable[str]) -> list[str]:
    """The full names that a full name, a bare name or a glob pattern stands for."""
    known = list(known)
    if pattern in known:
        return [pattern]
    return [name for name in known if matches([pattern], name, name.partition("/")[2])]


def unknown(problem: str, name: str, known: Collection[str]) -> ConfigError:
    nearest = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, known, n=1))
    choices = f"Choose from: {printable(', '.join(known))}." if known else "Nothing was logged."
    return ConfigError(f"{problem}{nearest} {choices}")
