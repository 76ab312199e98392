"""The best and the latest value of each metric, over the whole history."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import traincore

_LOWER_IS_BETTER = frozenset(
    {"loss", "error", "err", "nll", "perplexity", "ppl", "mse", "rmse", "mae", "wer", "cer", "fid"}
)
_HIGHER_IS_BETTER = frozenset(
    {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "iou", "miou", "dice", "map"}
    | {"bleu", "rouge", "psnr", "ssim", "r2", "reward", "top1", "top5"}
)
_NOT_EVALUATIONS = ("train", "epoch", "run")


class Score(NamedTuple):
    value: float
    epoch: int
    step: int
    is_best: bool
    """False if it is only the latest: there is no telling which way is better."""


class Scores:
    def __init__(self, goals: Mapping[str, str]) -> None:
        self.first_time: float | None = None
        self._goals = goals
        self._follows_steps = any(name.startswith("train/") for name in goals)
        self._scores: dict[str, Score] = {}
        self._latest: dict[str, traincore.Record] = {}

    def add(self, records: Sequence[traincore.Record]) -> None:
        self.first_time = self.first_time or records[0].time
        for record in records:
            if scalars := record.scalars:
                self._latest[record.phase] = record
                if record.phase != "train" or self._follows_steps:
                    for name, value in scalars.items():
                        self._score(f"{record.phase}/{name}", value, record)

    def best(self) -> dict[str, Score]:
        """The metrics that were asked for, or else the evaluations', or else all."""
        if self._goals:
            return {name: self._scores[name] for name in self._goals if name in self._scores}
        return {
            name: score
            for name, score in self._scores.items()
            if name.partition("/")[0] not in _NOT_EVALUATIONS
        } or self._scores

    def latest(self) -> dict[str, float]:
        return {
            f"{phase}/{name}": value
            for phase, record in self._latest.items()
            if phase not in ("epoch", "run")
            for name, value in record.scalars.items()
        }

    def _score(self, name: str, value: float, record: traincore.Record) -> None:
        goal = self._goals.get(name) or _goal_by_name(name)
        is_best = goal is not None and not (isinstance(value, float) and math.isnan(value))
        beats = operator.lt if goal == "min" else operator.gt
        held = self._scores.get(name)
        if held is None or not held.is_best or beats(value, held.value):
            self._scores[name] = Score(value, record.epoch, record.step, is_best)


@lru_cache(maxsize=4096)
def _goal_by_name(full_name: str) -> str | None:
    words = set(re.split(r"[^a-z0-9]+", full_name.partition("/")[2].lower()))
    return "min" if words & _LOWER_IS_BETTER else "max" if words & _HIGHER_IS_BETTER else None
