"""Which training values are smoothed, on the bar and in plots.

A learning rate or a counter has no noise to remove, and an average would show values that it never
had, such as a lower and later peak.
"""

import re

from traincore import MovingAverage

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LOSSES = {"loss", "losses", "nll", "perplexity", "ppl"}
_RATES = {"lr", "lrs", "learningrate"}
_COUNTED = {
    *("step", "steps", "epoch", "epochs", "iter", "iters", "iteration", "iterations", "updates"),
    *("token", "tokens", "ntokens", "samples", "examples", "batches", "frames", "episodes"),
}
_AROUND_COUNTED = {"total", "global", "train", "training", "trainer", "input", "cumulative"}
_COUNTING = {"count", "counter", "seen", "consumed", "processed", "trained"}


def is_loss(name: str) -> bool:
    return any(word in _LOSSES or word.endswith("loss") for word in _words(name))


def is_rate_or_counter(name: str) -> bool:
    """By its bare name, `tokens_seen` is a counter, but `tokens/s` and `acc_step` are not."""
    words = _words(name)
    if not words or is_loss(name):
        return False
    if _RATES.intersection(words) or "learning rate" in " ".join(words):
        return True
    if "per" in words:
        return False
    rest = set(words) - _AROUND_COUNTED
    return bool(rest) and (rest <= _COUNTED or bool(rest & _COUNTING) or words[0] in ("n", "num"))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


class BarValue:
    """A training value as the bar shows it.

    Whatever its name, it counts as a counter for as long as it is whole and has never fallen.
    """

    def __init__(self, name: str, smoothing: float) -> None:
        self._average = MovingAverage(smoothing)
        self._is_exact = is_rate_or_counter(name)
        self._is_counting = not is_loss(name)
        self._last = float("-inf")

    @property
    def value(self) -> float:
        return self._last if self._is_exact or self._is_counting else self._average.value

    def add(self, value: float) -> None:
        self._is_counting = self._is_counting and value >= self._last and value % 1 == 0
        self._last = value
        self._average.add(value)
