"""Refusing, or naming, the settings with which a resume cannot be exact."""

import inspect
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    ModelPruning,
    StochasticWeightAveraging,
)
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.strategies.single_xla import SingleDeviceXLAStrategy
from lightning.pytorch.strategies.xla import XLAStrategy

import traincore
from traincore import ConfigError
from traincore_lightning._compat import callbacks_of, validates_by_the_clock

_USE_LIGHTNING = "or use lightning.Trainer"
_UNSAFE_CALLBACKS = {
    StochasticWeightAveraging: "replaces the scheduler during the run. WeightAveraging is exact",
    ModelPruning: "changes the model's keys during the run",
}


def checked_run_arguments(arguments: object) -> dict[str, Any]:
    if arguments is None:
        return {}
    if not isinstance(arguments, Mapping):
        raise ConfigError(
            f"traincore= is a {type(arguments).__name__}. Pass a mapping of Run's arguments, "
            "such as {'extra_plugins': ['tensorboard']}."
        )
    known = inspect.signature(traincore.Run).parameters
    if unknown := [name for name in arguments if name not in known]:
        raise ConfigError(f"traincore= has {unknown[0]!r}. Run takes: {', '.join(known)}.")
    return dict(arguments)


def check_strategy_name(strategy: object) -> None:
    """Lightning would first ask the user to install DeepSpeed."""
    if isinstance(strategy, str) and strategy.startswith("deepspeed"):
        raise _unsupported_strategy(strategy)


def check_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    is_refused = isinstance(strategy, DeepSpeedStrategy | XLAStrategy | SingleDeviceXLAStrategy)
    if is_refused or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy):
        raise _unsupported_strategy(type(strategy).__name__)
    if "://" in trainer.default_root_dir:
        raise ConfigError(
            "default_root_dir is a URL, but a run's folder must be local. Choose a local one, and "
            "pass the URL as traincore={'extra_plugins': {'checkpoint': {'mirror': URL}}}."
        )


def check_module(module: object) -> None:
    if any(kind.__module__.startswith("pytorch_lightning.") for kind in type(module).__mro__):
        raise ConfigError(
            f"{type(module).__name__} is a module of pytorch_lightning, whose classes do not mix "
            "with those of lightning. Write `import lightning.pytorch as pl` in place of "
            "`import pytorch_lightning as pl`."
        )
    step = getattr(module, "training_step", None)
    if step is not None and "dataloader_iter" in inspect.signature(step).parameters:
        raise ConfigError(
            "training_step takes dataloader_iter, whose position cannot be resumed. "
            f"Take a batch instead, {_USE_LIGHTNING}."
        )


def check_callbacks(trainer: Trainer) -> None:
    for callback in callbacks_of(trainer):
        if isinstance(callback, BatchSizeFinder | LearningRateFinder):
            raise ConfigError(
                f"{type(callback).__name__} trains trial steps inside the run, at each start. "
                "Search with Lightning's Tuner before fit instead."
            )


def name_obstacles(trainer: Trainer) -> None:
    """Call this once the module has added its own callbacks."""
    callbacks = callbacks_of(trainer)
    reasons = [
        f"{kind.__name__} {reason}"
        for kind, reason in _UNSAFE_CALLBACKS.items()
        if any(isinstance(callback, kind) for callback in callbacks)
    ]
    if validates_by_the_clock(trainer):
        reasons.append("val_check_interval is a time, so validation falls on other steps")
    for reason in reasons:
        traincore.warn(f"a resume of this run may not be exact: {reason}.")


def _unsupported_strategy(name: str) -> ConfigError:
    return ConfigError(
        f"traincore cannot save and resume the strategy {name}. "
        f"Train on one device or with DDP, {_USE_LIGHTNING}."
    )
