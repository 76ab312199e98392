"""Stepping a learning-rate scheduler at the moment that the user chose."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from traincore._errors import ConfigError, suggest
from traincore._recipes.keeping import entry_of, keep
from traincore._run import Run


class Schedule:
    """Make it before the optimizer is added to the run's state."""

    def __init__(self, run: Run, scheduler: Any, on: str, *, has_val: bool) -> None:
        self._run = run
        self._scheduler = scheduler
        self._moment, self._metric = _parse(scheduler, on, has_val)
        if scheduler is not None and entry_of(run, scheduler) is None:
            if isinstance(scheduler, LRScheduler) and entry_of(run, scheduler.optimizer):
                keep(run, "param_groups", ScheduledSettings(scheduler))
            keep(run, "scheduler", scheduler)

    def after(self, moment: str) -> None:
        """`moment` is `step`, `val` or `epoch`."""
        if moment != self._moment:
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


class ScheduledSettings:
    """The optimizer's rates and momenta, for a scheduler that was built inside the run.

    Its constructor wrote those of step 0 over the ones that the run had just restored.
    """

    def __init__(self, scheduler: LRScheduler) -> None:
        self._optimizer: Optimizer = scheduler.optimizer
        rates = [group["lr"] for group in self._optimizer.param_groups]
        # Other rates than the new scheduler's were restored, or chosen by the user: they stay.
        self._were_reset = rates == getattr(scheduler, "_last_lr", None)

    def state_dict(self) -> dict[str, Any]:
        groups = self._optimizer.param_groups
        return {"groups": [{k: v for k, v in each.items() if k != "params"} for each in groups]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._were_reset:
            for group, saved in zip(self._optimizer.param_groups, state["groups"], strict=True):
                group.update(saved)


def _parse(scheduler: Any, on: str, has_val: bool) -> tuple[str | None, str | None]:
    """When to step, and on which metric."""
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
    phase, _, name = str(on).partition("/")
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
