"""The plugin: its options, what it remembers, and when it stops the run."""

import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import traincore
from traincore import ConfigError, Outcome, Run, hookimpl, option
from traincore_early_stopping._patience import PatienceCounter


@dataclass(kw_only=True)
class EarlyStopping:
    """Stops the run at the Nth evaluation in a row that does not beat the best."""

    monitor: str = option("val/loss", help="The full name of an evaluation's or epoch's metric.")
    mode: Literal["min", "max"] = option("min", help="Whether lower or higher is better.")
    patience: int = option(
        3, help="Stop at the Nth evaluation in a row with no improvement.", at_least=1
    )
    min_delta: float = option(
        0.0, help="An improvement must beat the best by more than this.", at_least=0
    )

    def __post_init__(self) -> None:
        self._reset()

    def validate(self) -> None:
        traincore.check_monitor(self.monitor, plugin="early-stopping")
        phase, name = traincore.split_name(self.monitor)
        if phase != "epoch" and not traincore.is_evaluation(phase):
            raise self._option_error(
                "monitor", f"Give an evaluation's metric, or an epoch's, as in 'epoch/{name}'"
            )
        if not math.isfinite(self.min_delta):
            raise self._option_error("min_delta", "Give a finite number")

    def state_dict(self) -> dict[str, Any]:
        return {
            "measure": self._comparison_options(),
            "tally": self._counter.state_dict(),
            "stopped_with_patience": self.patience if self._has_stopped else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._reset()
        if state["measure"] == self._comparison_options():
            self._counter.load_state_dict(state["tally"])
            self._has_stopped = state["stopped_with_patience"] == self.patience

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if not run.resumed:  # the instance may have served another run
            self._reset()
        if self._has_stopped:
            traincore.warn(
                f"this run was stopped early: {self._stop_reason()}. "
                "To go on, change an option of 'early-stopping', such as its patience."
            )
            run.request_stop(self._stop_reason())

    @hookimpl
    def on_evaluation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._check_improvement(run, run.phase, metrics)

    @hookimpl(wrapper=True)
    def on_epoch_end(self, run: Run, metrics: Mapping[str, float]) -> Generator[None, Any, Any]:
        # A value that another `on_epoch_end` hook logs is not in `metrics`. It reaches
        # `run.metrics`, but there a tie looks like an epoch that logged nothing, so refuse it.
        before = repr(run.metrics.get(self.monitor))  # compared as text, so that NaN equals NaN
        results = yield
        is_late = self.monitor not in metrics and repr(run.metrics.get(self.monitor)) != before
        if is_late and self._phase() == "epoch":
            raise ConfigError(
                f"The early-stopping plugin monitors {self.monitor!r}, which an epoch_end hook "
                "logs too late to be compared. Log it in the loop, or log it from an "
                "evaluation_finishing hook and monitor that evaluation's metric."
            )
        self._check_improvement(run, "epoch", metrics)
        return results

    @hookimpl
    def on_run_end(self, run: Run, outcome: Outcome) -> None:
        if outcome == "completed" and self.monitor not in run.metrics:
            traincore.warn(self._not_logged_message(run.metrics))

    def _check_improvement(self, run: Run, phase: str, metrics: Mapping[str, float]) -> None:
        """Count the monitored metric, if this phase has it, and stop when patience runs out."""
        if phase != self._phase() or run.repeating or self._has_stopped:
            return
        if self.monitor not in metrics:
            if metrics and self.monitor not in run.metrics:
                raise ConfigError(self._not_logged_message(metrics))
            return
        missed = self._counter.add(metrics[self.monitor], run.epoch, run.step)
        if missed and self._counter.misses >= self.patience:
            self._has_stopped = True
            run.request_stop(self._stop_reason())

    def _reset(self) -> None:
        self._counter = PatienceCounter(self.mode, self.min_delta)
        self._has_stopped = False

    def _comparison_options(self) -> dict[str, Any]:
        """The options that the saved count depends on. If one changes, the count starts again."""
        return {"monitor": self.monitor, "mode": self.mode, "min_delta": self.min_delta}

    def _phase(self) -> str:
        return traincore.split_name(self.monitor)[0]

    def _stop_reason(self) -> str:
        counter = self._counter
        unit = "epoch" if self._phase() == "epoch" else "evaluation"
        span = f"{counter.misses} {unit}{'s' * (counter.misses != 1)}"
        if counter.best_step is None:
            return f"{self.monitor} had no finite value in {span}"
        best = f"{counter.best.value:.6g} (step {counter.best_step})"
        margin = f" by more than {self.min_delta:g}" if self.min_delta else ""
        return f"{self.monitor} did not improve on {best}{margin} in {span}"

    def _not_logged_message(self, metrics: Mapping[str, float]) -> str:
        return (
            f"The early-stopping plugin monitors {self.monitor!r}, which was not logged. "
            f"Log it, or choose among: {', '.join(metrics) or 'nothing so far'}."
        )

    def _option_error(self, name: str, fix: str) -> ConfigError:
        value = getattr(self, name)
        return ConfigError(f"Option {name!r} of plugin 'early-stopping' is {value!r}. {fix}.")
