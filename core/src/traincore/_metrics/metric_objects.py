"""Logged torchmetrics metrics: computed once over their pass, and reset before the next."""

from collections.abc import Mapping
from typing import Any

from traincore._ranks.base import SingleProcess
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
    result = getattr(metric, "_forward_cache", None)
    return {} if result is None else numbers_of(name, result)


class MetricObjects:
    """The metric objects of one pass."""

    def __init__(
        self, saved: Mapping[str, Any] | None = None, state: Mapping[str, Any] | None = None
    ) -> None:
        self.by_name: dict[str, Any] = {}
        self._saved = dict(saved or {})  # from before a resume, until the name is logged again

    def add(self, name: str, metric: Any) -> None:
        is_new = all(metric is not other for other in self.by_name.values())
        self.by_name[name] = metric
        if (saved := self._saved.pop(name, None)) and is_new:
            _merge(name, metric, saved["parts"])

    def compute(self, ranks: SingleProcess) -> dict[str, dict[str, float]]:
        """Each metric's numbers, the same on all ranks."""
        names = ranks.exchange("the end of a pass", list(self.by_name))
        results = {name: saved["results"] for name, saved in self._saved.items()}
        for name in sorted(self.by_name):
            # Its own syncing would wait for ever for a rank that does not have it.
            everywhere = ranks.size > 1 and all(name in theirs for theirs in names)
            results[name] = _results(name, self.by_name[name], sync=everywhere)
        if len(set(map(frozenset, names))) == 1:
            return {name: results[name] for name in (*self._saved, *names[0])}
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
        parts = {name: saved["parts"] for name, saved in self._saved.items()}
        parts |= {name: _parts_state(metric) for name, metric in self.by_name.items()}
        results = self.compute(ranks)
        return {name: {"results": results[name], "parts": parts[name]} for name in parts}


def _results(name: str, metric: Any, *, sync: bool) -> dict[str, float]:
    modules = metric.modules() if hasattr(metric, "modules") and not sync else ()
    syncing = [part for part in modules if getattr(part, "_to_sync", False)]
    try:
        for part in syncing:
            part._to_sync = False
        return {key: resolve(value) for key, value in numbers_of(name, metric.compute()).items()}
    finally:
        for part in syncing:
            part._to_sync = True


def _parts(metric: Any) -> list[Any]:
    """A metric and those nested in it that hold state which `state=` would not have saved."""
    modules = metric.modules() if hasattr(metric, "modules") else ()
    return [part for part in modules if hasattr(part, "merge_state") and not part.state_dict()]


def _parts_state(metric: Any) -> list[dict[str, Any]]:
    return [dict(part.metric_state) for part in _parts(metric)]


def _merge(name: str, metric: Any, saved_parts: list[dict[str, Any]]) -> None:
    try:
        if not hasattr(metric, "modules"):
            raise TypeError("it is not a torchmetrics metric")
        merged: set[int] = set()  # a collection's members may share their tensors
        for part, saved in zip(_parts(metric), saved_parts, strict=True):
            if saved and merged.isdisjoint(map(id, part.metric_state.values())):
                merged.update(map(id, part.metric_state.values()))
                part.merge_state({key: _to(value, part.device) for key, value in saved.items()})
    except Exception as error:
        warn(
            f"the metric {name!r} cannot take up its state from before the resume "
            f"({describe(error)}), so this epoch's value covers only the later batches."
        )


def _to(state: Any, device: Any) -> Any:
    return [item.to(device) for item in state] if isinstance(state, list) else state.to(device)
