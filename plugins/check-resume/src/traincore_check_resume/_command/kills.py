"""Choosing where to save and to kill, from the points of the unbroken start."""

from collections.abc import Sequence
from itertools import pairwise

from traincore_check_resume._plan import Kill
from traincore_check_resume._trace import Point

MID_EPOCH, EPOCH_END, EVALUATION = "in mid-epoch", "after an epoch's end", "in an evaluation"

_STEPS_REDONE = 2
_STEPS_LEFT = 5
"""In the pass after a checkpoint, if it is long enough, so that a fault has time to show."""
_RARE_PERIOD = 11
"""Scripts seldom do something every N batches for a prime N of this size."""


def choose_kills(points: Sequence[Point]) -> list[Kill]:
    """One or two for each kind of place among a run's points. No two share a checkpoint."""
    steps = [point for point in points if point.kind == "step"]
    if not steps:
        return []
    kills: dict[str, Kill] = {}

    def nearest(candidates: list[Point], share: float) -> Point | None:
        target = steps[0].step + share * (steps[-1].step - steps[0].step)
        free = (it for it in candidates if it.key not in kills)
        return min(free, key=lambda it: abs(it.step - target), default=None)

    def add(save: Point | None, place: str, kill: Point | None = None) -> None:
        if save is not None:
            kill = kill or [it for it in steps if it.step > save.step][:_STEPS_REDONE][-1]
            kills[save.key] = Kill(run=save.run, save_at=save.key, kill_at=kill.key, place=place)

    # The first epoch's end shifts every schedule that a resume starts again, whatever its period.
    epoch_ends = [it for it in points if it.kind == "epoch" and it.step < steps[-1].step]
    add(nearest([it for it in epoch_ends if it.step >= steps[0].step], 0), EPOCH_END)

    inner = [a for a, b in pairwise(steps) if _is_same_pass(a, b, 1)]
    early = [
        a
        for a, b in zip(steps, steps[_STEPS_LEFT:], strict=False)
        if _is_same_pass(a, b, _STEPS_LEFT)
    ]
    # A lost counter that is only tested as `i % n` does no harm after a multiple of n batches.
    best = (_with_prime_batches(*it) for it in ((early, _RARE_PERIOD), (early, 3), (inner, 3)))
    middle = nearest(next(filter(None, best), inner), 0.4)
    add(middle, MID_EPOCH)

    evaluations = {
        before.key: (before, point)
        for before, point in pairwise(points)
        if point.kind == "evaluation" and before.kind in ("step", "epoch")
    }
    if save := nearest([before for before, _ in evaluations.values()], 0.7):
        add(save, EVALUATION, evaluations[save.key][1])

    if middle is not None and (middle.batches < _RARE_PERIOD or len(kills) < 2):
        others = [it for it in inner if it.batches != middle.batches]
        add(nearest(_with_prime_batches(others, 3) or others, 0.7), MID_EPOCH)
    return list(kills.values())


def _is_same_pass(earlier: Point, later: Point, steps: int) -> bool:
    return earlier.epoch == later.epoch and earlier.batches + steps <= later.batches


def _with_prime_batches(points: list[Point], least: int) -> list[Point]:
    def is_prime(number: int) -> bool:
        return all(number % divisor for divisor in range(2, int(number**0.5) + 1))

    return [point for point in points if point.batches >= least and is_prime(point.batches)]
