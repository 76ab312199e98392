"""The Trainer's evaluations as evaluation passes of the run."""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import TrainerCallback

from traincore import Run
from traincore_transformers._logs import evaluation_name, loggable


class Evaluations(TrainerCallback):
    """Makes one record of each evaluation, and tells the run of each batch, to show progress."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._open: tuple[str, dict[str, object]] | None = None
        """The open evaluation's prefix, and its values so far."""
        self._persistent_loaders: dict[str, tuple[Any, Any]] = {}

    def record(self, prefix: str, evaluate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Record what the function logs and returns. Nested calls join that record."""
        if self._open is not None:
            return evaluate()
        values: dict[str, object] = {}
        with self._run.evaluation(evaluation_name(prefix)):
            self._open = f"{prefix}_", values
            try:
                self.take(metrics := evaluate())
            finally:
                self._open = None
            self._run.log(values)
        return metrics

    def take(self, logs: Mapping[str, object]) -> dict[str, object]:
        """Keep the values that belong to an evaluation, and return the others."""
        if self._open is not None:
            prefix, values = self._open
            values |= loggable(logs, prefix)
            return {}
        values = loggable(logs)
        if own := {name: values.pop(name) for name in list(values) if name.startswith("eval_")}:
            with self._run.evaluation("eval"):  # not `val`, where plugins expect their metric
                self._run.log(loggable(own, "eval_"))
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
        if self._open is not None:
            with self._run.evaluation_batch():
                pass
