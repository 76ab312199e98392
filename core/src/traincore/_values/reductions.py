"""The values of `reduce` in `run.log`, and how each but the mean combines two numbers."""

import math
from collections.abc import Callable
from typing import Literal, get_args

from traincore._types.errors import LogError
from traincore._values.numbers import plain_number

Reduce = Literal["mean", "sum", "last", "min", "max"]
REDUCTIONS: tuple[str, ...] = get_args(Reduce)

# A NaN spreads, as it does in a mean. Python's own `min` and `max` keep it only if it comes first.
COMBINE: dict[str, Callable[[float, float], float]] = {
    "sum": lambda old, new: plain_number(old + new),
    "last": lambda old, new: new,
    "min": lambda old, new: new if new < old or math.isnan(new) else old,
    "max": lambda old, new: new if new > old or math.isnan(new) else old,
}


def check_reduce(reduce: object) -> None:
    if not isinstance(reduce, str) or reduce not in REDUCTIONS:
        raise LogError(f"reduce is {reduce!r}. Give one of {', '.join(map(repr, REDUCTIONS))}.")
