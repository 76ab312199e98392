"""`--where`: a name, a comparison and a value. The text is parsed, and never evaluated."""

import json
import math
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from traincore import ConfigError
from traincore_console._metric_names import matches, unknown_name_error
from traincore_console._sweep.names import Names
from traincore_console._sweep.results import Column, RunResult

_SIGN = re.compile(r"<=|>=|!=|==|[=<>]")
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_STATUSES = ("running", "completed", "stopped", "interrupted", "failed", "killed", "unreadable")
_WORDS = {True: ("true",), False: ("false",), None: ("none", "null")}
_QUOTED = re.compile(r"""(["'])(.*)\1""", re.DOTALL)


class Comparison(NamedTuple):
    """One way to read a condition."""

    name: str
    sign: str
    value: str


class Condition:
    """One `--where`. A name may hold a sign itself, as `recall@k=5` does, so it has readings."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.readings = [
            Comparison(name, sign[0], _unquoted(text[sign.end() :].strip()))
            for sign in _SIGN.finditer(text)
            if (name := text[: sign.start()].strip())
        ]
        if not self.readings:
            raise ConfigError(
                f"--where {text!r} compares nothing. Write a name, one of = != < <= > >=, and a "
                "value, in quotes so that the shell leaves it alone: 'val/loss<2'."
            )

    def is_known_to(self, names: Names) -> bool:
        return any(names.matching(reading.name) for reading in self.readings)

    def bind(self, names: Names, runs: Sequence[RunResult]) -> "Filter":
        """Raises `ConfigError` for a condition that cannot be what the user meant."""
        known = (reading for reading in self.readings if names.matching(reading.name))
        name, sign, value = next(known, self.readings[0])
        column = names.one(name, "filter by")
        if column == Column("own", "status") and value not in _STATUSES:
            raise unknown_name_error(f"There is no status {value!r}.", value, _STATUSES)
        kinds = {type(run.get(column)) for run in runs} - {type(None)}
        is_numeric = column.kind == "metric" or (bool(kinds) and kinds <= {int, float})
        is_none = column.kind == "hparam" and value.lower() in _WORDS[None]
        if _number(value) is None and (sign in _ORDERS or (is_numeric and not is_none)):
            raise ConfigError(
                f"--where {self._text!r} needs a number after {sign}, and not {value!r}. "
                "For several conditions, repeat --where."
            )
        return Filter(column, sign, value)


class Filter(NamedTuple):
    """A condition whose column is known."""

    column: Column
    sign: str
    value: str

    def accepts(self, run: RunResult) -> bool:
        own = run.get(self.column)
        if self.sign in _ORDERS:
            return (number := _number(own)) is not None and _ORDERS[self.sign](
                number, _number(self.value)
            )
        is_run = self.column == Column("own", "run")
        is_equal = matches([self.value], own) if is_run else _equals(own, self.value)
        return is_equal != (self.sign == "!=")


def _unquoted(text: str) -> str:
    return found[2] if (found := _QUOTED.fullmatch(text)) else text


def _number(value: object) -> float | None:
    """Text counts too: YAML reads 1e-3 as text, and run.json holds an infinity as text."""
    if isinstance(value, str):
        for kind in int, float:
            with suppress(ValueError):
                return kind(value)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _equals(own: object, text: str) -> bool:
    if own is None or isinstance(own, bool):
        return text.lower() in _WORDS[own]
    if isinstance(own, list | dict):
        spellings = str(own), json.dumps(own, ensure_ascii=False)
        return _bare(text) in map(_bare, spellings)
    if (ours := _number(own)) is not None and (theirs := _number(text)) is not None:
        return ours == theirs or (_is_nan(ours) and _is_nan(theirs))
    return own == text


def _is_nan(number: float) -> bool:
    return isinstance(number, float) and math.isnan(number)


def _bare(text: str) -> str:
    return re.sub(r"""[\s"']""", "", text)
