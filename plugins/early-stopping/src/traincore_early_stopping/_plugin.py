"""The plugin: its options, what it remembers, and when it stops the run."""

import math
from collections.abc import Generator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

import traincore
from traincore import ConfigError, Outcome, Run, hookimpl, option
from traincore_early_stopping._tally import Tally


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
        self._start_afresh()

    def validate(self) -> None:
        phase, _, name = self.monitor.partition("/")
        if not phase or not name:
            raise self._mistake("monitor", "Give the full name, with its phase, as in 'val/loss'")
        if phase in ("train", "run"):
            raise self._mistake(
                "monitor", f"Give an evaluation's metric, or an epoch's, as in 'epoch/{name}'"
            )
        if not math.isfinite(self.min_delta):
            raise self._mistake("min_delta", "Give a finite number")

    def state_dict(self) -> dict[str, Any]:
        return {
            "measure": self._measure(),
            "tally": asdict(self._tally),
            "stopped_with_patience": self.patience if self._has_stopped else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start_afresh()
        if state["measure"] == self._measure():
            self._tally = Tally(**state["tally"])
            self._has_stopped = state["stopped_with_patience"] == self.patience

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if not run.resumed:  # the instance may have served another run
            self._start_afresh()
        if self._has_stopped:
            traincore.warn(
                f"this run was stopped early: {self._reason()}. "
                "To go on, change an option of 'early-stopping', such as its patience."
            )
            run.request_stop(self._reason())

    @hookimpl
    def on_evaluation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._judge(run, run.phase, metrics)

    @hookimpl(wrapper=True)
    def on_epoch_end(self, run: Run, metrics: Mapping[str, float]) -> Generator[None, Any, Any]:
        # `metrics` lacks what the other hooks log. Only a new value shows in `run.metrics`, so a
        # tie there could not be told from an epoch that logged nothing.
        before = repr(run.metrics.get(self.monitor))  # as text, in which NaN equals NaN
        results = yield
        is_late = self.monitor not in metrics and repr(run.metrics.get(self.monitor)) != before
        if is_late and self.monitor.startswith("epoch/"):
            raise ConfigError(
                f"The early-stopping plugin monitors {self.monitor!r}, which an epoch_end hook "
                "logs too late to be judged. Log it in the loop, or log it from an "
                "evaluation_finishing hook and monitor that evaluation's metric."
            )
        self._judge(run, "epoch", metrics)
        return results

    @hookimpl
    def on_run_end(self, run: Run, outcome: Outcome) -> None:
        if outcome == "completed" and self.monitor not in run.metrics:
            traincore.warn(self._not_logged(run.metrics))

    def _judge(self, run: Run, phase: str, metrics: Mapping[str, float]) -> None:
        if not self.monitor.startswith(f"{phase}/") or run.repeating or self._has_stopped:
            return
        if self.monitor not in metrics:
            if metrics and self.monitor not in run.metrics:
                raise ConfigError(self._not_logged(metrics))
            return
        score = self._signed(metrics[self.monitor])
        missed = self._tally.add(score, self.min_delta, run.epoch, run.step)
        if missed and self._tally.misses >= self.patience:
            self._has_stopped = True
            run.request_stop(self._reason())

    def _start_afresh(self) -> None:
        self._tally = Tally()
        self._has_stopped = False

    def _measure(self) -> dict[str, Any]:
        """The options without which the tally means nothing."""
        return {"monitor": self.monitor, "mode": self.mode, "min_delta": self.min_delta}

    def _signed(self, value: float) -> float:
        return value if self.mode == "min" else -value

    def _reason(self) -> str:
        tally = self._tally
        unit = "epoch" if self.monitor.startswith("epoch/") else "evaluation"
        span = f"{tally.misses} {unit}{'s' * (tally.misses != 1)}"
        if tally.best_step is None:
            return f"{self.monitor} had no finite value in {span}"
        best = f"{self._signed(tally.best):.6g} (step {tally.best_step})"
        margin = f" by more than {self.min_delta:g}" if self.min_delta else ""
        return f"{self.monitor} did not improve on {best}{margin} in {span}"

    def _not_logged(self, metrics: Mapping[str, float]) -> str:
        return (
            f"The early-stopping plugin monitors {self.monitor!r}, which was not logged. "
            f"Log it, or choose among: {', '.join(metrics) or 'nothing so far'}."
        )

    def _mistake(self, name: str, fix: str) -> ConfigError:
        value = getattr(self, name)
        return ConfigError(f"Option {name!r} of plugin 'early-stopping' is {value!r}. {fix}.")
