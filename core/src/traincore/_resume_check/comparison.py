"""Comparing the fingerprints of redone steps with those from before the restart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from traincore._resume_check.fingerprints import Fingerprint

# Where kernels are not deterministic, rounding errors grow with each step. So the weights are
# judged only this many steps past the checkpoint, and may be off by this share of their movement
# for each of those steps.
_STEPS_JUDGED = 8
_TOLERANCE_PER_STEP = 0.01

_ADVICE = {
    "accumulate": "Use the same accumulate= and the same length of loader.",
    "batch": (
        "Likely causes: a dataset, sampler or collate function with a generator or counter of its "
        "own, data that the script changes as it trains, or other data or loader settings. Draw "
        "from the global generators, or put what the loader remembers in state."
    ),
    "rates": (
        "Likely causes: a scheduler that is not in state, or a rate that is worked out from a "
        "local counter. Put the scheduler in state, or work the rate out from run.step."
    ),
    "generators": (
        "Likely causes: code that draws depending on a local counter, enumerate or the clock, a "
        "loader that is drawn from by hand, or another thread that draws. Use run.step and "
        "run.batch for counters, and give other threads generators of their own."
    ),
    "weights": (
        "Likely causes: something that carries over between steps and is not in state, such as an "
        "optimizer, a hidden state, a prefetched batch or a second loader, or a counter such as "
        "enumerate's. Put it in state, and use run.step and run.batch for counters."
    ),
    "rounding": (
        "Likely causes: another CPU, number of threads or version of torch, parameters or ranks "
        "that are summed in another order, or a kernel that is not deterministic. For the same "
        "bits, keep those the same and call torch.use_deterministic_algorithms(True)."
    ),
}


class StepDifference(NamedTuple):
    """The first thing that differs in a step."""

    step: int
    rank: int
    kind: str
    what: str

    @property
    def advice(self) -> str:
        return _ADVICE[self.kind]


@dataclass
class RankComparison:
    """Compares one rank's steps, in order.

    A batch may hold a clock, and libraries draw from Python's generator for their retries. So a
    difference in either is ignored once the weights have changed and still match.
    """

    start: Fingerprint
    """Taken at the checkpoint's position, to tell how far the weights have moved since."""
    has_rounding: bool = False
    suspect: StepDifference | None = None
    """A difference that the weights have neither confirmed nor cleared."""

    def __post_init__(self) -> None:
        self._harmless: set[str] = set()
        self._previous = self.start

    def compare(self, before: Fingerprint, now: Fingerprint) -> StepDifference | None:
        """Return the difference that makes the resume inexact, if this step shows one."""
        weights = self._weight_difference(before, now)
        previous, self._previous = self._previous, now
        has_moved = _differing(previous.weights, now.weights) and _shared(before, now)
        for key, difference in _input_differences(before, now).items():
            if key in self._harmless:
                continue
            if weights or key not in ("batch", "python") or not _shared(before, now):
                return self.suspect or difference
            if has_moved and self._can_judge(now):
                self._harmless.add(key)
            else:
                self.suspect = self.suspect or difference
        if weights:
            return self.suspect or weights
        if has_moved and self._can_judge(now):
            self.suspect = None
        return None

    def _can_judge(self, now: Fingerprint) -> bool:
        return not self.has_rounding or now.step - self.start.step <= _STEPS_JUDGED

    def _weight_difference(self, before: Fingerprint, now: Fingerprint) -> StepDifference | None:
        if not (names := _differing(before.weights, now.weights)):
            return None
        is_rounding = self._is_rounding(before, now)
        if not (before.is_deterministic and now.is_deterministic):
            if is_rounding or now.step - self.start.step > _STEPS_JUDGED:
                self.has_rounding = True
                return None
        elif is_rounding and self._is_within_few_ulps(before, now, names):
            what = f"the data are the same, but the weights differ by rounding ({names[0]})"
            return StepDifference(now.step, now.rank, "rounding", what)
        return StepDifference(now.step, now.rank, "weights", f"the weights differ ({names[0]})")

    def _is_rounding(self, before: Fingerprint, now: Fingerprint) -> bool:
        """Whether most elements that moved are close, for how far they moved.

        It is not all of them, because Adam gives a full step to a gradient that is only noise.
        """
        if not (names := [name for name in _shared(before, now) if name in self.start.values]):
            return True
        start, old, new = (
            np.concatenate([each.values_of(name) for name in names])
            for each in (self.start, before, now)
        )
        with np.errstate(all="ignore"):
            share = _TOLERANCE_PER_STEP * (now.step - self.start.step)
            is_close = abs(new - old) <= share * abs(old - start) + now.epsilon * abs(old)
        moved = (old != start) | (new != start)
        return bool(2 * is_close[moved].sum() >= moved.sum())

    def _is_within_few_ulps(self, before: Fingerprint, now: Fingerprint, names: list[str]) -> bool:
        old, new = (np.concatenate([each.values_of(n) for n in names]) for each in (before, now))
        with np.errstate(all="ignore"):
            return bool(abs(new - old).max() <= 8 * now.epsilon * abs(old).max())


def _input_differences(before: Fingerprint, now: Fingerprint) -> dict[str, StepDifference]:
    """What differs besides the weights, in the order in which a step uses it."""
    found: dict[str, tuple[str, str]] = {}
    if before.group_size != now.group_size:
        what = f"it accumulates {now.group_size} batch(es), not {before.group_size}"
        found["accumulate"] = "accumulate", what
    if before.batch != now.batch and None not in (before.batch, now.batch):
        found["batch"] = "batch", "its batch differs"
    for name in _differing(before.rates, now.rates):
        what = f"the learning rates of {name!r} are {now.rates[name]}, not {before.rates[name]}"
        found["rates"] = "rates", what
    for name in _differing(before.generators, now.generators):
        found[name] = "generators", f"the state of the random generator {name!r} differs"
    return {key: StepDifference(now.step, now.rank, *each) for key, each in found.items()}


def _shared(before: Fingerprint, now: Fingerprint) -> list[str]:
    return [name for name in now.weights if name in before.weights]


def _differing(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    # As text, in which NaN equals NaN.
    return [name for name in now if name in before and repr(before[name]) != repr(now[name])]
