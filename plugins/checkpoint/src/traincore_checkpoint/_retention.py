"""Which checkpoints to keep. Everything here is a pure function of their manifests.

The current options decide about recent checkpoints. Milestones and the best are kept for good: the
options of earlier starts go on protecting those among the steps that they had reached.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Literal, Protocol

from traincore import best_first

_YIELDING_TO_BUDGET = {"last", "epoch"}


@dataclass(frozen=True, kw_only=True)
class PermanentRule:
    """The options of one start that keep checkpoints for good."""

    monitor: str | None = None
    mode: Literal["min", "max"] = "min"
    keep_best: int = 1
    keep_every_steps: int | None = None


@dataclass(frozen=True, kw_only=True)
class RetentionPolicy:
    """The options of one start that say what to keep. Each manifest stores them as `policy`."""

    keep_last: int = 3
    monitor: str | None = None
    mode: Literal["min", "max"] = "min"
    keep_best: int = 1
    keep_epochs: int | None = None
    keep_every_steps: int | None = None
    max_bytes: int | None = None

    @property
    def permanent_rule(self) -> PermanentRule:
        return PermanentRule(
            monitor=self.monitor,
            mode=self.mode,
            keep_best=self.keep_best,
            keep_every_steps=self.keep_every_steps,
        )


EarlierRules = Mapping[PermanentRule, int]
"""The rules of earlier starts, oldest first, each with the last step that was saved under it."""


class Candidate(Protocol):
    """The part of a manifest that retention looks at."""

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
    @property
    def finite(self) -> bool | None: ...
    @property
    def policy(self) -> RetentionPolicy: ...
    @property
    def earlier_rules(self) -> EarlierRules: ...


@dataclass(frozen=True)
class Retention:
    """Applies a policy, and the rules of earlier starts, to checkpoints listed oldest first."""

    policy: RetentionPolicy
    earlier_rules: EarlierRules

    @classmethod
    def of(
        cls, oldest_first: Sequence[Candidate], policy: RetentionPolicy | None = None
    ) -> "Retention":
        """The retention for these checkpoints under `policy`, by default that of the newest."""
        policy = policy or (oldest_first[-1].policy if oldest_first else RetentionPolicy())
        rules: dict[PermanentRule, int] = {}
        for each, following in zip_longest(oldest_first, oldest_first[1:]):
            if following and _have_same_rules(each, following):
                continue  # the last checkpoint of a start says all that its others do
            for rule, step in (
                *each.earlier_rules.items(),
                (each.policy.permanent_rule, each.step),
            ):
                if rule.monitor or rule.keep_every_steps:
                    rules[rule] = max(step, rules.pop(rule, 0))
        rules.pop(policy.permanent_rule, None)
        return cls(policy, rules)

    @property
    def ranking_rule(self) -> PermanentRule:
        """The rule whose monitor says which checkpoint is the best: the latest that has one."""
        newest_first = self.policy.permanent_rule, *reversed(list(self.earlier_rules))
        return next((rule for rule in newest_first if rule.monitor), newest_first[0])

    def overridden(self, **options: int | None) -> "Retention":
        """With these options in place of those of every start, the earlier ones included."""
        permanent = {k: v for k, v in options.items() if k in ("keep_best", "keep_every_steps")}
        rules: dict[PermanentRule, int] = {}
        for rule, step in self.earlier_rules.items():
            changed = replace(rule, **permanent)  # type: ignore[arg-type]
            rules[changed] = max(step, rules.pop(changed, 0))
        return Retention(replace(self.policy, **options), rules)  # type: ignore[arg-type]

    def ranks(self, oldest_first: Sequence[Candidate]) -> dict[str, int]:
        """The rank of each checkpoint that has a score, by name. The best has rank 1."""
        ranked = _ranked(oldest_first, self.ranking_rule)
        return {name: rank for rank, name in enumerate(ranked, 1)}

    def reasons_to_keep(
        self, oldest_first: Sequence[Candidate], pinned: Iterable[str] = ()
    ) -> dict[str, list[str]]:
        """Why each checkpoint stays, by name. A checkpoint that is not listed can be deleted."""
        policy, candidates = self.policy, _last_of_each_step(oldest_first)
        names = [each.name for each in candidates]
        epoch_ends = [each.name for each in candidates if each.ends_epoch]
        best, earlier_best = self._best(oldest_first)
        milestones = self._milestones(candidates)
        finite, unchecked = _last_finite(oldest_first)
        kept_by_reason = {
            "newest": names[-1:],
            "last": names[-policy.keep_last :] if policy.keep_last else [],
            "best": best,
            "earlier best": earlier_best - best,
            "epoch": epoch_ends[-policy.keep_epochs :] if policy.keep_epochs else [],
            "milestone": milestones,
            "pinned": pinned,
            "finite": finite,
            "unchecked": set(unchecked) - milestones - best - earlier_best,
        }
        reasons: dict[str, list[str]] = {}
        for reason, kept in kept_by_reason.items():
            for name in kept:
                reasons.setdefault(name, []).append(reason)
        if policy.max_bytes is not None:
            _fit_budget(reasons, oldest_first, policy.max_bytes)
        return reasons

    def _milestones(self, candidates: Sequence[Candidate]) -> set[str]:
        rules = *self.earlier_rules.items(), (self.policy.permanent_rule, math.inf)
        return {
            each.name
            for rule, last_step in rules
            if (period := rule.keep_every_steps)
            for each in candidates
            if each.step % period == 0 and each.step <= last_step
        }

    def _best(self, oldest_first: Sequence[Candidate]) -> tuple[set[str], set[str]]:
        """The best by the ranking rule's monitor and mode, and the best by any other."""
        rules = {**self.earlier_rules, self.policy.permanent_rule: math.inf}
        ranking = self.ranking_rule
        best: set[str] = set()
        others: set[str] = set()
        for rule in (each for each in rules if each.monitor):
            # Later checkpoints can beat a rule's best if they were judged the same way.
            last_step = max(step for later, step in rules.items() if _continues(later, rule))
            rivals = [each for each in oldest_first if each.step <= last_step]
            is_ranking = (rule.monitor, rule.mode) == (ranking.monitor, ranking.mode)
            (best if is_ranking else others).update(_ranked(rivals, rule)[: rule.keep_best])
        return best, others


def _have_same_rules(one: Candidate, other: Candidate) -> bool:
    return one.policy == other.policy and one.earlier_rules == other.earlier_rules


def _continues(later: PermanentRule, rule: PermanentRule) -> bool:
    is_same_order = (later.monitor, later.mode) == (rule.monitor, rule.mode)
    return is_same_order and later.keep_best >= rule.keep_best


def _ranked(oldest_first: Sequence[Candidate], rule: PermanentRule) -> list[str]:
    """The names of the checkpoints that have a score, best first. The older wins a tie."""
    if (monitor := rule.monitor) is None:
        return []
    scored = (each for each in oldest_first if monitor in each.scores and each.finite is not False)
    scores = {each.name: each.scores[monitor] for each in _last_of_each_step(scored)}
    return best_first(scores, rule.mode)


def _last_finite(oldest_first: Sequence[Candidate]) -> tuple[list[str], list[str]]:
    """What to keep of a run that has diverged.

    That is the newest checkpoint known to be finite, and any newer ones that may be finite but
    were written by a release that did not check.
    """
    unchecked: list[str] = []
    has_diverged = False
    for each in reversed(oldest_first):
        if each.finite:
            return [] if each is oldest_first[-1] else [each.name], unchecked
        if each.finite is False:
            has_diverged = True
        elif has_diverged:
            unchecked.append(each.name)
    return [], unchecked


def _fit_budget(
    reasons: dict[str, list[str]], oldest_first: Sequence[Candidate], max_bytes: int
) -> None:
    kept = [each for each in oldest_first if each.name in reasons]
    # A file that checkpoints share takes its room once, and frees it with the last of them.
    shared = {each.name: getattr(each, "shared_files", {}).items() for each in kept}
    links = Counter(file for files in shared.values() for file in files)
    excess = sum(each.size for each in kept) - max_bytes
    excess -= sum(checksum.size * (count - 1) for (_, checksum), count in links.items())
    for each in kept:
        if excess > 0 and _YIELDING_TO_BUDGET.issuperset(reasons[each.name]):
            links.subtract(shared[each.name])
            excess -= each.size - sum(file[1].size for file in shared[each.name] if links[file])
            del reasons[each.name]


def _last_of_each_step(oldest_first: Iterable[Candidate]) -> list[Candidate]:
    return list({each.step: each for each in oldest_first}.values())
