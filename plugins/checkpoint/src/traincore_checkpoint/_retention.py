"""Which checkpoints to keep: a pure function of their manifests."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

_PROTECTED = {"newest", "best", "milestone"}


@dataclass(frozen=True, kw_only=True)
class Policy:
    keep_last: int = 3
    monitor: str | None = None
    mode: Literal["min", "max"] = "min"
    keep_best: int = 1
    keep_epochs: int | None = None
    keep_every_steps: int | None = None
    max_bytes: int | None = None

    def badness(self, scores: Mapping[str, float]) -> float | None:
        """The monitored score, signed so that lower is better; None if there is none, or NaN."""
        score = scores.get(self.monitor or "", math.nan)
        return None if math.isnan(score) else score if self.mode == "min" else -score

    def is_milestone(self, step: int) -> bool:
        return self.keep_every_steps is not None and step % self.keep_every_steps == 0


class Candidate(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def step(self) -> int: ...
    @property
    def ends_epoch(self) -> bool: ...
    @property
    def size(self) -> int: ...
    @property
    def scores(self) -> Mapping[str, float]: ...


def ranks_of(oldest_first: Sequence[Candidate], policy: Policy) -> dict[str, int]:
    """The rank of each that has a score, from 1 and best first. Of equals, the older wins."""
    if policy.monitor is None:
        return {}
    scored = [(policy.badness(c.scores), c.step, c.name) for c in _one_per_step(oldest_first)]
    best_first = sorted(each for each in scored if each[0] is not None)
    return {name: rank for rank, (_, _, name) in enumerate(best_first, 1)}


def reasons_to_keep(oldest_first: Sequence[Candidate], policy: Policy) -> dict[str, list[str]]:
    """Why each checkpoint stays, by name. One that is absent goes."""
    candidates = _one_per_step(oldest_first)
    names = [each.name for each in candidates]
    kept_by_rule = {
        "newest": names[-1:],
        "last": _final(names, policy.keep_last),
        "best": list(ranks_of(candidates, policy))[: policy.keep_best],
        "epoch": _final([each.name for each in candidates if each.ends_epoch], policy.keep_epochs),
        "milestone": [each.name for each in candidates if policy.is_milestone(each.step)],
    }
    reasons: dict[str, list[str]] = {}
    for rule, kept in kept_by_rule.items():
        for name in kept:
            reasons.setdefault(name, []).append(rule)
    if policy.max_bytes is not None:
        kept_ones = [each for each in candidates if each.name in reasons]
        excess = sum(each.size for each in kept_ones) - policy.max_bytes
        for each in kept_ones:
            if excess > 0 and _PROTECTED.isdisjoint(reasons[each.name]):
                excess -= each.size
                del reasons[each.name]
    return reasons


def _one_per_step(oldest_first: Sequence[Candidate]) -> list[Candidate]:
    return list({each.step: each for each in oldest_first}.values())


def _final(names: list[str], count: int | None) -> list[str]:
    return names[-count:] if count else []
