"""Matches the names and glob patterns that a user typed against the logged metrics."""

import re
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
    # A short name, such as `lr`, is far from `optimizer.lr`, but near to its last part.
    by_spelling = {re.split("[./]", each)[-1]: each for each in reversed(list(known))}
    by_spelling |= {each: each for each in known}
    found = get_close_matches(name, by_spelling, n=1) or get_close_matches(
        name.lower(), by_spelling, n=1, cutoff=0.5
    )
    nearest = "".join(f" Did you mean {by_spelling[near]!r}?" for near in found)
    choices = f"Choose from: {printable(', '.join(known))}." if known else "Nothing was logged."
    return ConfigError(f"{problem}{nearest} {choices}")
