"""Logged torchmetrics metrics: computed once over their pass, and reset before the next.

After a resume in mid-pass, a metric that is in the run's state has been restored with it. Any other
is first seen when it is logged again, and the batches from before the resume are merged in then.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from torch import nn

from traincore._compat import metrics as compat
from traincore._ranks.base import SingleProcess
from traincore._state import metrics
from traincore._state.modules import layers_in
from traincore._state.trees import copy_tree
from traincore._utils.messages import describe, warn
from traincore._values.means import means_of_entries
from traincore._values.numbers import Value, resolve, take_number


def numbers_of(name: str, result: object) -> dict[str, Value]:
    """A metric's result as numbers. A mapping, as a collection gives, becomes `name/key`."""
    if isinstance(result, Mapping):
        return {k: v for key in result for k, v in numbers_of(f"{name}/{key}", result[key]).items()}
    return {name: take_number(name, result)}


def batch_numbers(name: str, metric: Any) -> dict[str, Value]:
    """What the metric returned when it was last called. `update` alone leaves nothing."""
    result = compat.batch_result(metric)
    return {} if result is None else numbers_of(name, result)


class MetricObjects:
    """The metric objects of one pass."""

    def __init__(
        self, saved: Mapping[str, Any] | None = None, state: Mapping[str, Any] | None = None
    ) -> None:
        """`saved` is from `state_dict`, and `state` is the run's."""
        self.by_name: dict[str, Any] = {}
        self._saved = dict(saved or {})  # from before a resume, until the name is logged again
        self._merged: set[int] = set()
        self._names = dict.fromkeys(self._saved)
        if any("place" in each for each in self._saved.values()):
            places = _places(state or {})
            for name, each in list(self._saved.items()):
                if (metric := places.get(tuple(each.get("place", ())))) is not None:
                    self.by_name[name] = metric
                    del self._saved[name]

    def add(self, name: str, metric: Any) -> None:
        self.by_name[name] = metric
        if saved := self._saved.pop(name, None):
            self._merge(name, metric, saved["parts"])

    def compute(
        self, ranks: SingleProcess, *, is_partial: bool = False
    ) -> dict[str, dict[str, float]]:
        """Each metric's numbers, the same on all ranks. In mid-pass, one may have none yet."""
        names = ranks.exchange("the end of a pass", list(self.by_name))
        results = {name: saved["results"] for name, saved in self._saved.items()}
        for name in sorted(self.by_name):
            # Its own syncing would wait for ever for a rank that does not have it.
            everywhere = ranks.size > 1 and all(name in theirs for theirs in names)
            results[name] = {}
            with suppress(Exception) if is_partial else nullcontext():  # as for too few samples
                results[name] = _results(name, self.by_name[name], sync=everywhere)
        if len(set(map(frozenset, names))) == 1:
            return {name: results[name] for name in (*self._names, *names[0])}
        warn(
            "a metric object was not logged on every rank, so its value is the plain mean of "
            "the ranks that logged it. Give each rank a batch."
        )
        by_rank = ranks.exchange("the end of a pass", results)
        every_name = dict.fromkeys(name for theirs in by_rank for name in theirs)
        return {n: means_of_entries([(r[n], 1) for r in by_rank if n in r]) for n in every_name}

    def state_dict(
        self, ranks: SingleProcess, state: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Leaves out the parts that are saved with the run's `state`."""
        places = {id(v): k for k, v in _places(state or {}).items()} if self.by_name else {}
        saved = {name: dict(each) for name, each in self._saved.items()}
        for name, metric in self.by_name.items():
            own = {k: part for k, part in _parts(metric).items() if id(part) not in places}
            saved[name] = {"parts": metrics.capture(own)}
            if id(metric) in places:
                saved[name]["place"] = places[id(metric)]
        with _undisturbed(self.by_name):
            results = self.compute(ranks, is_partial=True)
        return {name: each | {"results": results[name]} for name, each in saved.items()}

    def _merge(self, name: str, metric: Any, saved: dict[str, Any] | list[Any]) -> None:
        try:
            if not (parts := _parts(metric)):
                raise TypeError("it is not a torchmetrics metric")
            states = _from_list(parts, saved) if isinstance(saved, list) else saved
            for prefix, state in copy_tree(states).items():
                if state is None:
                    raise TypeError("its state could not be stored")
                if id(part := parts[prefix]) not in self._merged:  # it may be logged twice
                    self._merged.add(id(part))
                    compat.merge_earlier(part, state)
        except Exception as error:
            warn(
                f"the metric {name!r} cannot take up its state from before the resume "
                f"({describe(error)}), so this epoch's value covers only the later batches. "
                "Put the metric in the run's state."
            )


def _results(name: str, metric: Any, *, sync: bool) -> dict[str, float]:
    with compat.without_syncing(() if sync else _parts(metric).values()):
        return {key: resolve(value) for key, value in numbers_of(name, metric.compute()).items()}


def _parts(metric: Any) -> dict[str, nn.Module]:
    return metrics.parts_in(layers_in(metric)) if isinstance(metric, nn.Module) else {}


def _places(state: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
    """The entries of the state and the layers of its modules, by entry and prefix."""
    return {
        (name, prefix): each
        for name, thing in state.items()
        for prefix, each in (
            layers_in(thing) if isinstance(thing, nn.Module) else {"": thing}
        ).items()
    }


@contextmanager
def _undisturbed(by_name: Mapping[str, Any]) -> Iterator[None]:
    """Saving must not count as computing: `MinMaxMetric` remembers each result."""
    before = [(p, dict(vars(p))) for metric in by_name.values() for p in _parts(metric).values()]
    try:
        yield
    finally:
        for part, attributes in before:
            vars(part).update(attributes)


def _from_list(parts: Mapping[str, Any], saved: list[Any]) -> dict[str, Any]:
    """Release 0.1.0 saved a list: the values of the metrics that had an empty `state_dict`."""
    prefixes = [k for k, v in parts.items() if hasattr(v, "merge_state") and not v.state_dict()]
    return {
        prefix: {"values": {k: each[k] for k in compat.state_names(parts[prefix])}, "counters": {}}
        for prefix, each in zip(prefixes, saved, strict=True)
    }
