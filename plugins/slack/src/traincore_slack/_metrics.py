"""The best and the latest value of each metric, over the whole history."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from traincore import BestValue, Record, is_evaluation, join_name, split_name

Mode = Literal["min", "max"]

_LOWER_IS_BETTER = frozenset(
    {"loss", "error", "err", "nll", "perplexity", "ppl", "mse", "rmse", "mae", "wer", "cer", "fid"}
)
_HIGHER_IS_BETTER = frozenset(
    {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "iou", "miou", "dice", "map"}
    | {"bleu", "rouge", "psnr", "ssim", "r2", "reward", "top1", "top5"}
)


class ReportedValue(NamedTuple):
    """A metric's value for the final message, and where it was logged."""

    value: float
    epoch: int
    step: int
    is_best: bool
    """False if it is only the latest value: the mode is unknown, or every value was NaN."""


class ReportedMetrics:
    """The metrics for the messages. `modes` is the plugin's option `best`."""

    def __init__(self, modes: Mapping[str, Mode]) -> None:
        self.first_time: float | None = None
        self._modes = modes
        self._includes_steps = any(split_name(name)[0] == "train" for name in modes)
        self._reported: dict[str, ReportedValue] = {}
        self._best: dict[str, BestValue] = {}
        self._latest: dict[str, Record] = {}

    def add(self, records: Sequence[Record]) -> None:
        self.first_time = self.first_time or records[0].time
        for record in records:
            if scalars := record.scalars:
                self._latest[record.phase] = record
                if record.phase != "train" or self._includes_steps:
                    for name, value in scalars.items():
                        self._add_value(join_name(record.phase, name), value, record)

    def best(self) -> dict[str, ReportedValue]:
        """The metrics that were asked for, or else the evaluations', or else all."""
        if self._modes:
            return {name: self._reported[name] for name in self._modes if name in self._reported}
        return {
            name: reported
            for name, reported in self._reported.items()
            if is_evaluation(split_name(name)[0])
        } or self._reported

    def latest(self) -> dict[str, float]:
        """The values of the latest step, and of the latest evaluation of each name."""
        return {
            join_name(phase, name): value
            for phase, record in self._latest.items()
            if phase == "train" or is_evaluation(phase)
            for name, value in record.scalars.items()
        }

    def _add_value(self, name: str, value: float, record: Record) -> None:
        if name not in self._reported and (mode := self._modes.get(name) or _guess_mode(name)):
            self._best[name] = BestValue(mode)
        is_best = name in self._best and self._best[name].update(value)
        if is_best or name not in self._reported or not self._reported[name].is_best:
            self._reported[name] = ReportedValue(value, record.epoch, record.step, is_best)


def _guess_mode(full_name: str) -> Mode | None:
    """Whether lower or higher is better, if a word in the metric's name tells."""
    words = set(re.split(r"[^a-z0-9]+", split_name(full_name)[1].lower()))
    return "min" if words & _LOWER_IS_BETTER else "max" if words & _HIGHER_IS_BETTER else None
