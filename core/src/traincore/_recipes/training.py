"""`fit`: the usual training loop. Each option's details are in a module of their own."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from traincore._recipes.arguments import check_kind, check_positive, check_run, no_batches
from traincore._recipes.averaging import WeightAverage
from traincore._recipes.evaluation import evaluate_in
from traincore._recipes.loss import LossFunction, LossRunner
from traincore._recipes.models import Device, Placement, Precision, unwrap
from traincore._recipes.modes import TrainingMode
from traincore._recipes.plan import TrainingPlan
from traincore._recipes.run_state import (
    add_to_state,
    beats_best_checkpoint,
    restore_best,
    store_with_best,
)
from traincore._recipes.schedule_length import warn_if_counted_in_steps
from traincore._recipes.scheduling import SchedulerStepper
from traincore._recipes.updating import WeightUpdater
from traincore._run.run import Run
from traincore._state.generators import undisturbed


def fit(
    run: Run,
    model: nn.Module,
    optimizer: Optimizer,
    loss_fn: LossFunction,
    train: Iterable[Any],
    val: Iterable[Any] | None = None,
    *,
    epochs: int,
    device: Device = None,
    precision: Precision = None,
    accumulate: int = 1,
    clip_norm: float | None = None,
    scheduler: object = None,
    schedule_on: str = "epoch",
    average_decay: float | None = None,
    evaluate_every: int | None = None,
    metrics: Mapping[str, Any] | None = None,
    load_best: bool = False,
    dry_batches: int | None = None,
    overfit_steps: int | None = None,
) -> None:
    """Train until the run has done `epochs` epochs. Whatever `run.state` lacks is added to it.

    Args:
        loss_fn: Called as `loss_fn(model, batch)`. It returns the loss, or a mapping with `loss`
            and more values to log. Three names are not logged: `preds` and `target` go to
            `metrics` and `run.outputs`, and `weight` replaces the batch's size in means.
        device: Where to move the model and each batch. With None, nothing is moved.
        precision: `"bf16"` or `"fp16"` for autocast. The second also scales the loss.
        accumulate: How many batches make a step.
        clip_norm: The most that the gradients' total norm may be.
        scheduler: A learning-rate scheduler.
        schedule_on: When it steps: `"step"`, `"epoch"`, or on a metric such as `"val/loss"`.
        average_decay: Keep a moving average of the weights as `run.state["average"]`, and
            evaluate that.
        evaluate_every: Evaluate every N steps and after the last, and not after each epoch.
        metrics: torchmetrics metrics by name, computed over each epoch and each evaluation.
        load_best: End with the best checkpoint's weights in the model.
        dry_batches: A dry run: this many batches of each loader, once. Nothing is saved.
        overfit_steps: A dry run: this many steps on the first batch. Nothing is saved.
    """
    check_run(run)
    check_kind("optimizer", optimizer, Optimizer, "a torch.optim.Optimizer")
    if clip_norm is not None:
        check_positive("clip_norm", clip_norm)
    if average_decay is not None:
        check_positive("average_decay", average_decay, below=1)
    if load_best:
        store_with_best(run)  # fails now rather than after training
    plan = TrainingPlan(
        train=train, val=val, epochs=epochs, accumulate=accumulate, evaluate_every=evaluate_every
    )
    if scheduler is not None and schedule_on == "epoch" and not run.rank:
        warn_if_counted_in_steps(scheduler, plan, run.max_steps)
    plan = plan.or_dry_run(run, dry_batches, overfit_steps)
    placement = Placement(model, device, precision)
    run._note_options(
        "fit",
        accumulate=accumulate,
        average_decay=average_decay,
        clip_norm=clip_norm,
        evaluate_every=evaluate_every,
        precision=placement.dtype and str(placement.dtype),
        schedule_on=schedule_on,
    )
    training, validation = (LossRunner(run, loss_fn, metrics, placement) for _ in range(2))

    unwrapped = unwrap(model)[-1]
    evaluated_entry = add_to_state(run, "model", unwrapped)
    schedule = SchedulerStepper(run, scheduler, schedule_on, has_val=val is not None)
    updater = WeightUpdater(run, model, optimizer, placement, clip_norm)
    average = WeightAverage(model, average_decay) if average_decay else None
    if average:
        evaluated_entry = add_to_state(run, "average", average.module)
    mode = TrainingMode(model)

    def evaluate() -> None:
        evaluated = average.for_evaluation() if average else model
        evaluate_in(run, "val", validation, evaluated, plan.val)

    def validate() -> None:
        evaluate()
        schedule.after("val")

    for epoch in run.epochs(plan.epochs):
        mode.apply()
        plan.set_epoch(epoch)
        steps_before = run.step
        for batch in run.train(plan.train, accumulate=plan.accumulate):
            with updater.accumulating():
                updater.backward(training.compute_loss(model, batch))
            if run.should_step:
                updater.step()
                if average:
                    average.update()
                schedule.after("step")
                if plan.is_evaluated_after_step(run.step):
                    validate()
        if run.step == steps_before and not run.stopping:
            raise no_batches("train")
        if plan.is_evaluated_after_epoch():
            validate()
        schedule.after("epoch")

    are_final_weights_best = False
    if plan.is_evaluated_after_training(run.step) and not run.repeating:
        # This follows the last checkpoint and draws nothing, so a run that is asked for more
        # epochs has the weights and the history of one that was asked for all at once.
        with undisturbed():
            evaluate()
        are_final_weights_best = beats_best_checkpoint(run)

    if plan.is_dry:
        run.request_stop("a dry run", save=False)
    elif load_best:
        if not are_final_weights_best:
            restore_best(run, {evaluated_entry: run.state[evaluated_entry]})
        if average:
            unwrapped.load_state_dict(average.module.state_dict())
