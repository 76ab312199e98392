"""From calls of `log` to records: which scope a value belongs to, and when a scope closes."""

import time
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from torch import Tensor

from traincore._metrics.metric_objects import MetricObjects, batch_numbers, numbers_of
from traincore._metrics.names import LoggedNames
from traincore._ranks.base import SingleProcess
from traincore._types.errors import LogError, suggest
from traincore._types.names import join_name, split_name
from traincore._types.position import Position
from traincore._types.records import Media
from traincore._values.means import (
    Entry,
    Means,
    PhaseMetrics,
    Totals,
    means_of,
    totals_from_state,
    totals_to_state,
)
from traincore._values.numbers import (
    INT64,
    Value,
    is_metric_object,
    take_number,
    take_weight,
)

_STEPS_AT_ONCE = 256
_NUMBER_TYPES_SEEN: set[type] = set()


class Scope:
    """What has been logged towards one record."""

    __slots__ = ("entries", "means", "media", "metric_objects", "names", "phase")

    def __init__(
        self, phase: str, names: LoggedNames, metric_objects: MetricObjects | None = None
    ) -> None:
        self.phase = phase
        self.names = names.checked(phase, "mean")
        self.entries: list[Entry] = []
        self.means = Means()
        self.media: dict[str, Media] = {}
        self.metric_objects = metric_objects


class Recorder:
    """Collects logged values in the open scope, and writes a draft when that scope ends."""

    def __init__(self, position: Position, ranks: SingleProcess) -> None:
        self.write = ranks.write
        """Takes each draft to rank 0's dispatcher. The loop replaces it to hold drafts back."""
        self.metrics = LatestMetrics(self)
        self.records_made = 0
        """How many records this attempt has made, besides those of steps."""
        self.names = LoggedNames(gives_hints=ranks.rank == 0)
        self.training = Scope("train", self.names, MetricObjects())
        self._position = position
        self._ranks = ranks
        self._epoch = Scope("epoch", self.names)
        self._training_results: dict[str, float] = {}
        self._scopes = [Scope("run", self.names)]
        self._latest: dict[str, dict[str, list[Entry]]] = {}
        self._training_means = Means()
        self._ended_steps: list[list[Entry]] = []  # not yet added to the two above
        self._to_reset: list[Any] = []

    def log(self, values: Mapping[str, object], weight: Any, reduce: str) -> None:
        if type(values) is not dict and not hasattr(values, "items"):
            raise LogError(
                f"log takes a mapping such as {{'loss': loss}}, not {type(values).__name__}."
            )
        if type(weight) is not int or weight < 0:
            weight = take_weight(weight)
        scope = self._scopes[-1]
        names = scope.names
        if reduce != "mean":
            names, weight = self.names.checked(scope.phase, reduce), reduce
        numbers: dict[str, Value] = {}
        others: dict[str, object] = {}
        for name, value in values.items():
            if name not in names:
                self.names.add(name, scope.phase, reduce)
            if type(value) is float:
                numbers[name] = value
                continue
            if type(value) is Tensor and value.is_cpu:  # the usual loss, with no further call
                try:
                    if type(number := value.item()) is float:
                        numbers[name] = number
                        continue
                except RuntimeError:  # not one element: `take_number` reports that below
                    pass
            if type(value) is int and value in INT64:
                numbers[name] = value
            elif type(value) not in _NUMBER_TYPES_SEEN and _is_no_number(value):
                others[name] = value
            else:
                numbers[name] = take_number(name, value)
        if others:
            self._take_others(scope, others, numbers)
        if scope is self.training:
            if numbers:
                scope.entries.append((numbers, weight))
        elif scope.phase == "run":
            self._finish(scope, [(numbers, weight)])
        else:
            scope.means.extend([(numbers, weight)])
            if scope is self._epoch:
                self._publish("epoch", [(numbers, weight)])

    def start_epoch(self) -> None:
        self._epoch = Scope("epoch", self.names)
        self._restart_training_means({})
        self._training_results = {}
        self._scopes.append(self._epoch)

    def epoch_metrics(self) -> PhaseMetrics:
        training, between_passes = self._epoch_means()
        entries: list[Entry] = [(training | between_passes, 1)]
        self._publish("epoch", entries)
        return PhaseMetrics("epoch", entries)

    def end_epoch(self, *, was_cut: bool) -> None:
        """An epoch that was cut short makes a record only if it logged outside its passes."""
        self._scopes.pop()
        training, between_passes = self._epoch_means()
        if not was_cut or between_passes or self._epoch.media:
            self._finish(self._epoch, [(training | between_passes, 1)], self._ranks.rank == 0)

    def start_training(self) -> None:
        self.reset_metric_objects()
        self.training.metric_objects = MetricObjects()
        self._scopes.append(self.training)

    def end_step(self) -> None:
        """Kept short, because after a step's arithmetic all code runs from cold caches."""
        scope, position = self.training, self._position
        entries, media = scope.entries, None
        if scope.media:
            media, scope.media = scope.media, {}
        elif not entries:
            return
        scope.entries = []
        self.write((position.step, position.epoch, time.time(), "train", entries, media))
        self._ended_steps.append(entries)
        if len(self._ended_steps) >= _STEPS_AT_ONCE:
            self._fold_ended_steps()

    def pause_training(self, *, in_epoch: bool) -> None:
        """What is logged from now on belongs to the epoch or to the run, and not to a step."""
        self._scopes.append(self._epoch if in_epoch else self._scopes[0])

    def resume_training(self) -> None:
        if self._scopes[-1] is not self.training:
            self._scopes.pop()

    def end_training(self) -> None:
        self.resume_training()
        self._scopes.pop()
        self._training_results |= self._compute(self.training, self._ranks)
        self.training.metric_objects = MetricObjects()
        self.epoch_metrics()

    def start_evaluation(self, name: str) -> None:
        self.reset_metric_objects()
        self._scopes.append(Scope(name, self.names, MetricObjects()))

    def end_evaluation(self, ranks: SingleProcess) -> PhaseMetrics:
        scope = self._scopes.pop()
        totals = ranks.exchange(f"the end of the evaluation {scope.phase!r}", scope.means.totals())
        entries: list[Entry] = [(means_of(*totals) | self._compute(scope, ranks), 1)]
        self._finish(scope, entries, ranks.rank == 0)
        return PhaseMetrics(scope.phase, entries)

    def latest_entries(self, phase: str, name: str) -> list[Entry] | None:
        """The entries of the open step if it has the name, or else of the latest such record."""
        if phase == "train":
            for entries in chain([self.training.entries], reversed(self._ended_steps)):
                if any(name in numbers for numbers, _ in entries):
                    return entries
        return self._latest.get(phase, {}).get(name)

    def full_names(self) -> list[str]:
        earlier = [
            join_name(phase, name) for phase, names in self._latest.items() for name in names
        ]
        recent = [*chain.from_iterable(self._ended_steps), *self.training.entries]
        return list(dict.fromkeys([*earlier, *PhaseMetrics("train", recent)]))

    def reset_metric_objects(self) -> None:
        """Reset the last pass's metrics. This comes late, so the user can still compute them."""
        while self._to_reset:
            self._to_reset.pop().reset()

    def has_metric_objects(self) -> bool:
        """Whether the open training pass has logged any."""
        return bool(self.training.metric_objects and self.training.metric_objects.by_name)

    def state_dict(self, entries: Mapping[str, Any], ranks: SingleProcess) -> dict[str, Any]:
        """The open epoch's means. Metric objects among the state's `entries` are saved there."""
        assert self.training.metric_objects is not None
        totals = {"training": self._training_totals(), "between_passes": self._epoch.means.totals()}
        return totals_to_state(totals) | {
            "training_results": self._training_results,
            "metric_objects": self.training.metric_objects.state_dict(ranks, entries),
        }

    def load_state_dict(self, state: Mapping[str, Any], entries: Mapping[str, Any]) -> None:
        self._restart_training_means(totals_from_state(state, "training"))
        self._epoch.means = Means(totals_from_state(state, "between_passes"))
        self._training_results = dict(state["training_results"])
        self.training.metric_objects = MetricObjects(state["metric_objects"], entries)

    def load_latest(self, metrics: Mapping[str, float]) -> None:
        self._fold_ended_steps()
        self._latest = {}
        for full_name, value in metrics.items():
            phase, name = split_name(full_name)
            self._publish(phase, [({name: value}, 1)])

    def _fold_ended_steps(self) -> None:
        self._note_latest("train", self._ended_steps)
        self._training_means.extend(chain.from_iterable(self._ended_steps))
        self._ended_steps.clear()

    def _training_totals(self) -> Totals:
        self._fold_ended_steps()
        return self._training_means.totals()

    def _restart_training_means(self, totals: Totals) -> None:
        self._fold_ended_steps()
        self._training_means = Means(totals)

    def _take_others(self, scope: Scope, others: dict[str, Any], numbers: dict[str, Value]) -> None:
        for name, value in others.items():
            if isinstance(value, Media):
                scope.media[name] = value
            elif scope.metric_objects is None:
                numbers |= numbers_of(name, value.compute())
            else:
                if scope is self.training:
                    numbers |= batch_numbers(name, value)
                scope.metric_objects.add(name, value)

    def _compute(self, scope: Scope, ranks: SingleProcess) -> dict[str, float]:
        assert scope.metric_objects is not None
        self._to_reset += scope.metric_objects.by_name.values()
        return {
            k: v for each in scope.metric_objects.compute(ranks).values() for k, v in each.items()
        }

    def _epoch_means(self) -> tuple[dict[str, float], dict[str, float]]:
        """The means over all ranks: of the training passes, and of what was logged between."""
        own = self._training_totals(), self._epoch.means.totals()
        training, between_passes = zip(*self._ranks.exchange("an epoch's means", own), strict=True)
        return means_of(*training) | self._training_results, means_of(*between_passes)

    def _finish(self, scope: Scope, entries: list[Entry], writes: bool = True) -> None:
        media = None
        if scope.media:
            media, scope.media = scope.media, {}
        elif not entries or not entries[0][0]:
            return
        self._publish(scope.phase, entries)
        self.records_made += 1
        if writes:
            position = self._position
            self.write((position.step, position.epoch, time.time(), scope.phase, entries, media))

    def _publish(self, phase: str, entries: list[Entry]) -> None:
        self._fold_ended_steps()
        self._note_latest(phase, [entries])

    def _note_latest(self, phase: str, records: list[list[Entry]]) -> None:
        names = set[str]().union(*[numbers for each in records for numbers, _ in each])
        if names and names.issubset(self._latest.get(phase, ())):
            in_last = chain.from_iterable(numbers for numbers, _ in records[-1])
            records = records[-1:] if names.issubset(in_last) else records
        if latest := {name: each for each in records for numbers, _ in each for name in numbers}:
            self._latest.setdefault(phase, {}).update(latest)


def _is_no_number(value: object) -> bool:
    if isinstance(value, Media) or is_metric_object(value):
        return True
    _NUMBER_TYPES_SEEN.add(type(value))  # these checks cost more than all the rest of `log`
    return False


class LatestMetrics(Mapping[str, float]):
    """The latest value of every metric, by full name, with those of the open step."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getitem__(self, full_name: str) -> float:
        if (metrics := self._metrics_with(full_name)) is None:
            raise KeyError(
                f"{full_name!r} has not been logged.{suggest(str(full_name), self)} "
                f"These have: {', '.join(self) or 'none'}."
            )
        return metrics[full_name]

    def __contains__(self, full_name: object) -> bool:
        return self._metrics_with(full_name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._recorder.full_names())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _metrics_with(self, full_name: object) -> PhaseMetrics | None:
        phase, name = split_name(str(full_name))
        entries = self._recorder.latest_entries(phase, name)
        return None if entries is None else PhaseMetrics(phase, entries)
