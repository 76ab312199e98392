"""Steps `fit`'s learning-rate scheduler."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from traincore._recipes.run_state import add_to_state
from traincore._run.run import Run
from traincore._types.errors import ConfigError, suggest
from traincore._types.names import split_name


class SchedulerStepper:
    """Steps a scheduler after each step, evaluation or epoch, as `schedule_on` says."""

    def __init__(self, run: Run, scheduler: Any, on: str, *, has_val: bool) -> None:
        self._run = run
        self._scheduler = scheduler
        self._event, self._metric = _parse(scheduler, on, has_val)
        if scheduler is not None:
            add_to_state(run, "scheduler", scheduler)

    def after(self, event: str) -> None:
        """Step the scheduler if it is due after this event: `step`, `val` or `epoch`."""
        if event != self._event:
            return
        if self._metric is None:
            self._scheduler.step()
        elif self._metric in self._run.metrics:
            self._scheduler.step(self._run.metrics[self._metric])
        else:
            raise ConfigError(
                f"schedule_on={self._metric!r}, which was never logged."
                f"{suggest(self._metric, self._run.metrics)} "
                f"These were: {', '.join(self._run.metrics)}."
            )


def _parse(scheduler: Any, on: str, has_val: bool) -> tuple[str | None, str | None]:
    """The event after which to step, and the metric to pass to `step`, if any."""
    if scheduler is None:
        if on != "epoch":
            raise ConfigError(f"schedule_on={on!r} has no scheduler to step. Pass scheduler=.")
        return None, None
    kind = type(scheduler).__name__
    if not callable(getattr(scheduler, "step", None)):
        raise ConfigError(f"scheduler must be a learning-rate scheduler, but it is a {kind}.")
    if on in ("step", "epoch"):
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ConfigError(f'A {kind} steps on a metric. Pass schedule_on="val/loss", say.')
        return on, None
    phase, name = split_name(str(on))
    if phase not in ("val", "epoch") or not name:
        raise ConfigError(
            'schedule_on must be "step", "epoch", or a metric such as "val/loss" or "epoch/loss", '
            f"but it is {on!r}."
        )
    if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau):
        raise ConfigError(f'A {kind} takes no metric. Pass schedule_on="step" or "epoch".')
    if phase == "val" and not has_val:
        raise ConfigError(f"schedule_on={on!r} needs validation data. Pass val=.")
    return phase, on
