"""The Trainer's evaluations as evaluation passes of the run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainerCallback

from traincore import Run
from traincore_transformers._logs import evaluation_name, loggable


@dataclass
class OpenEvaluation:
    """Collects an evaluation's values, and is its loader: it gives `None` until it is over.

    The Trainer computes its metrics after its last batch, so its own loader would end too soon.
    """

    prefix: str
    values: dict[str, object] = field(default_factory=dict)
    is_over: bool = False

    def __iter__(self) -> Iterator[None]:
        while not self.is_over:
            yield None


class Evaluations(TrainerCallback):
    """Makes one record of each evaluation, and tells the run of each batch, to show progress."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._open: OpenEvaluation | None = None
        self._batches: Iterator[None] = iter(())
        self._persistent_loaders: dict[str, tuple[Any, Any]] = {}

    def record(self, prefix: str, evaluate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Record what the function logs and returns. Nested calls join that record."""
        if self._open is not None:
            return evaluate()
        evaluation = self._open = OpenEvaluation(f"{prefix}_")
        try:
            self._batches = self._run.evaluate(evaluation, evaluation_name(prefix))
            next(self._batches)
            self.take(metrics := evaluate())
            self._run.log(evaluation.values)
            evaluation.is_over = True
            next(self._batches, None)
        finally:
            self._open, self._batches = None, iter(())
        return metrics

    def take(self, logs: Mapping[str, object]) -> dict[str, object]:
        """Keep the values that belong to an evaluation, and return the others."""
        if self._open is not None:
            self._open.values |= loggable(logs, self._open.prefix)
            return {}
        values = loggable(logs)
        if own := {name: values.pop(name) for name in list(values) if name.startswith("eval_")}:
            self.record("eval", lambda: own)  # a callback has evaluated without the Trainer
        return values

    def loader(self, name: str, loader: Any) -> Any:
        """Hand the run a loader with persistent workers, which draws a seed only when it starts."""
        if not getattr(loader, "persistent_workers", False):
            return loader
        if name not in self._persistent_loaders:
            added = self._run.add_loader(f"evaluation/{name}", loader)
            self._persistent_loaders[name] = loader, added
        known, added = self._persistent_loaders[name]
        return added if known is loader else loader

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        next(self._batches, None)
