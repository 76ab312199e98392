"""The loaders and counts that `fit` trains with, and the shorter ones of a dry run."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import isgenerator
from itertools import islice
from typing import Any

from traincore._recipes.arguments import check_count, check_loader, no_batches
from traincore._run.run import Run
from traincore._types.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """The checked loaders, number of epochs and evaluation schedule of one call of `fit`."""

    train: Any
    val: Any
    epochs: int
    accumulate: int
    evaluate_every: int | None
    is_dry: bool = False

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs, least=0)
        check_count("accumulate", self.accumulate)
        self._check_loader("train", self.train, is_reused=self.epochs > 1)
        if self.evaluate_every is not None:
            check_count("evaluate_every", self.evaluate_every)
            if self.val is None:
                raise ConfigError("evaluate_every needs validation data. Pass val=.")
        if self.val is not None:
            is_reused = self.epochs > 1 or self.evaluate_every is not None
            self._check_loader("val", self.val, is_reused=is_reused)

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on the loader, its dataset and its samplers, where they have one."""
        batch_sampler = getattr(self.train, "batch_sampler", None)
        samplers = (getattr(each, "sampler", None) for each in (self.train, batch_sampler))
        parts = (self.train, getattr(self.train, "dataset", None), batch_sampler, *samplers)
        for part in {id(part): part for part in parts}.values():
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)

    def steps_per_epoch(self) -> int | None:
        """None if the loader has no length."""
        try:
            return -(-len(self.train) // self.accumulate) or None
        except (TypeError, NotImplementedError):
            return None

    def is_evaluated_after_step(self, step: int) -> bool:
        return self.evaluate_every is not None and step % self.evaluate_every == 0

    def is_evaluated_after_epoch(self) -> bool:
        return self.val is not None and self.evaluate_every is None

    def is_evaluated_after_training(self, step: int) -> bool:
        return self.evaluate_every is not None and not self.is_evaluated_after_step(step)

    def or_dry_run(
        self, run: Run, batches: int | None, overfit_steps: int | None
    ) -> "TrainingPlan":
        """Return a dry run's plan if one is asked for, or else this one. A dry run never saves."""
        if batches is not None and overfit_steps is not None:
            raise ConfigError("dry_batches and overfit_steps are two dry runs. Choose one.")
        if batches is not None:
            check_count("dry_batches", batches)
            _forbid_saving(run, "dry_batches")
            train = _first("train", self.train, batches)
            val = None if self.val is None else _first("val", self.val, batches)
            return _dry_plan(train, val, self.accumulate)
        if overfit_steps is not None:
            check_count("overfit_steps", overfit_steps)
            _forbid_saving(run, "overfit_steps")
            [batch] = _first("train", self.train, 1)
            once = None if self.val is None else RepeatedBatch(batch, 1)
            return _dry_plan(RepeatedBatch(batch, overfit_steps), once, accumulate=1)
        return self

    @staticmethod
    def _check_loader(name: str, loader: object, *, is_reused: bool) -> None:
        check_loader(name, loader)
        if is_reused and isgenerator(loader):
            raise ConfigError(
                f"{name} is a generator, which one pass uses up. "
                "Pass a DataLoader, a list, or an object with __iter__."
            )


@dataclass
class RepeatedBatch:
    """A loader that yields one batch a number of times, for `overfit_steps`."""

    batch: Any
    times: int

    def __len__(self) -> int:
        return self.times

    def __iter__(self) -> Iterator[Any]:
        # Each is a copy, because `loss_fn` may change its batch in place.
        return (copy.deepcopy(self.batch) for _ in range(self.times))


def _dry_plan(train: Any, val: Any, accumulate: int) -> TrainingPlan:
    return TrainingPlan(
        train=train, val=val, epochs=1, accumulate=accumulate, evaluate_every=None, is_dry=True
    )


def _first(name: str, loader: Any, count: int) -> list[Any]:
    if not (batches := list(islice(loader, count))):
        raise no_batches(name)
    return batches


def _forbid_saving(run: Run, option: str) -> None:
    if run.resumed or run.step:
        raise ConfigError(
            f"{option} needs a run that has not trained, but the one in {run.folder} is at "
            f"step {run.step}. Give the dry run another folder."
        )
    run.on("checkpoint_start")(lambda run: run.cancel_checkpoint())
