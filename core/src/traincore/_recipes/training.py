"""`fit`: the usual training loop. Each option's details are in a module of their own."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from traincore._recipes.arguments import check_kind, check_positive, check_run, no_batches
from traincore._recipes.averaging import MovingAverage
from traincore._recipes.evaluation import evaluate_in
from traincore._recipes.keeping import keep, ranking_store, restore_best
from traincore._recipes.models import Device, Placement, Precision, layers_of
from traincore._recipes.plan import Plan
from traincore._recipes.scheduling import Schedule
from traincore._recipes.scoring import LossFunction, Scorer
from traincore._recipes.updating import Updater
from traincore._run.run import Run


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
    """Train until the run has done `epochs` epochs. Whatever `state` lacks is added to it.

    Args:
        loss_fn: Called as `loss_fn(model, batch)`. It returns the loss, or a mapping with `loss`
            and more values to log. Three names are not logged: `preds` and `target` go to
            `metrics` and `run.outputs`, and `weight` stands in for the batch's size.
        device: Where to move the model and each batch. With None, nothing is moved.
        precision: `"bf16"` or `"fp16"` for autocast. The second also scales the loss.
        accumulate: How many batches make a step.
        clip_norm: The most that the gradients' total norm may be.
        scheduler: A learning-rate scheduler.
        schedule_on: When it steps: `"step"`, `"epoch"`, or on a metric such as `"val/loss"`.
        average_decay: Keep a moving average of the weights as `run.state["average"]`, and
            evaluate that.
        evaluate_every: Evaluate every N steps, and not after each epoch.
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
        ranking_store(run)  # refuses now, and not after all the training
    plan = Plan(
        train=train, val=val, epochs=epochs, accumulate=accumulate, evaluate_every=evaluate_every
    ).or_dry_run(run, dry_batches, overfit_steps)
    placement = Placement(model, device, precision)
    training, validation = (Scorer(run, loss_fn, metrics, placement) for _ in range(2))

    bare = layers_of(model)[-1]
    scored_entry = keep(run, "model", bare)
    schedule = Schedule(run, scheduler, schedule_on, has_val=val is not None)
    updater = Updater(run, model, optimizer, placement, clip_norm)
    average = MovingAverage(model, average_decay) if average_decay else None
    if average:
        scored_entry = keep(run, "average", average.module)

    def validate() -> None:
        scored = average.for_evaluation() if average else model
        evaluate_in(run, "val", validation, scored, plan.val)
        schedule.after("val")

    for epoch in run.epochs(plan.epochs):
        model.train()
        plan.set_epoch(epoch)
        steps_before = run.step
        for batch in run.train(plan.train, accumulate=plan.accumulate):
            with updater.accumulating():
                updater.backward(training.score(model, batch))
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

    if plan.is_dry:
        run.request_stop("a dry run", save=False)
    elif load_best:
        restore_best(run, {scored_entry: run.state[scored_entry]})
        if average:
            bare.load_state_dict(average.module.state_dict())
