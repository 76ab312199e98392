"""Matches the names and glob patterns that a user typed against the logged metrics."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from traincore import ConfigError, split_name
from traincore_console._text import printable


def matches(patterns: Iterable[str], *names: str) -> bool:
    """Whether any of the names equals or matches any of the glob patterns."""
    return any(name == glob or fnmatchcase(name, glob) for glob in patterns for name in names)


def metrics_named(pattern: str, known: Iterable[str]) -> list[str]:
    """The full names that a full name, a bare name or a glob pattern stands for."""
    known = list(known)
    if pattern in known:
        return [pattern]
    return [name for name in known if matches([pattern], name, split_name(name)[1])]


def unknown_name_error(problem: str, name: str, known: Collection[str]) -> ConfigError:
    """An error that states the problem, and offers the nearest name and all the known ones."""
    nearest = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, known, n=1))
    choices = f"Choose from: {printable(', '.join(known))}." if known else "Nothing was logged."
    return ConfigError(f"{problem}{nearest} {choices}")
