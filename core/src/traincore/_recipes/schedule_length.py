"""Notices a scheduler that was built to count steps, but that `fit` steps once an epoch."""

import math
from typing import Any

from torch.optim import lr_scheduler

from traincore._recipes.plan import TrainingPlan
from traincore._utils.messages import warn


def warn_if_counted_in_steps(scheduler: Any, plan: TrainingPlan, max_steps: int | None) -> None:
    per_epoch, epochs = plan.steps_per_epoch(), plan.epochs
    if per_epoch == 1 or not epochs:
        return
    steps = None if per_epoch is None else min(epochs * per_epoch, max_steps or math.inf)
    if per_epoch and steps:
        epochs = math.ceil(steps / per_epoch)
    if part := _part_counted_in_steps(scheduler, epochs, steps):
        warn(
            f"the {type(scheduler).__name__} has {part}, but fit steps it once an epoch, so only "
            f'{epochs} time(s). To step it with the optimizer, pass schedule_on="step".'
        )


def _part_counted_in_steps(scheduler: Any, epochs: int, steps: float | None) -> str | None:
    """A phrase for the part of the schedule that is far too long to be meant in epochs."""
    # Those of transformers are a LambdaLR over a `functools.partial`.
    function = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    keywords = getattr(function, "keywords", {})
    total, rise = keywords.get("num_training_steps"), keywords.get("num_warmup_steps")
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        total = scheduler.total_steps
    elif isinstance(scheduler, lr_scheduler.CyclicLR):
        rise = round(scheduler.total_size * scheduler.step_ratio)
    elif isinstance(scheduler, lr_scheduler.CosineAnnealingLR) and scheduler.T_max == steps:
        total = scheduler.T_max  # as often meant in epochs, so only an exact match tells
    # A run may stop short of a schedule in epochs, and be asked for the rest later.
    if total and total > epochs + 1 and total >= (steps or 0) / 2:
        return f"a schedule of {total} steps"
    if rise and rise > epochs and not total:
        return f"a warm-up of {rise} steps"
    return None
