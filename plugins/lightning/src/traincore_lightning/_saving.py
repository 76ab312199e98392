"""When the run saves and what it keeps, as a `ModelCheckpoint` asks, and what it can store."""

import dataclasses
import re
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from traincore import Run, Snapshot, join_name
from traincore_lightning._checkpoint_files import model_checkpoints
from traincore_lightning._compat import save_intervals

_VALIDATION_NAME = re.compile(r"(?<![a-z])(val|valid|validation)(?![a-z])", re.IGNORECASE)
_COUNTERS = ("step", "epoch", "global_step")  # monitored only to keep the newest k
_PLAIN_TYPES = (torch.Tensor, bool, int, float, str, bytes, type(None))


def adopt_checkpoint_settings(run: Run, trainer: Trainer) -> str | None:
    """Set the plugin's options that are still at their defaults, before the run is entered.

    Returns the full name of the metric that the plugin now monitors for a `ModelCheckpoint`.
    """
    plugin: Any = run.plugins.get("checkpoint")
    if not dataclasses.is_dataclass(type(plugin)):
        return None
    fields = dataclasses.fields(plugin)
    unset = {field.name for field in fields if getattr(plugin, field.name) == field.default}
    options: dict[str, Any] = {}
    for callback in reversed(model_checkpoints(trainer)):  # the first wins, as in Lightning
        options |= _intervals_of(callback)
        if "monitor" in unset:
            options |= _retention_of(callback, validates=trainer.enable_validation)
    options = {name: value for name, value in options.items() if name in unset}
    for name, value in options.items():
        setattr(plugin, name, value)
    return options.get("monitor")


def check_storable(run: Run, state: dict[str, Any]) -> None:
    """Have the run's store raise now, as it would at the first save."""
    snapshot = Snapshot(
        run_id=run.id,
        step=run.step,
        epoch=run.epoch,
        ends_epoch=False,
        metrics={},
        hparams={},
        state={"lightning": state},
        internal={},
    )
    run.plugin_manager.hook.check_snapshot(snapshot=snapshot)


def is_plain(value: Any) -> bool:
    """Whether it is made only of tensors, arrays, numbers and text, in built-in containers."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return is_plain(list(value.items()))
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return type(value) in _PLAIN_TYPES


def _intervals_of(callback: ModelCheckpoint) -> dict[str, Any]:
    steps, epochs, time = save_intervals(callback)
    options = {
        "every_steps": steps,
        "every_epochs": epochs,
        "every_seconds": time and time.total_seconds(),
    }
    return {name: value for name, value in options.items() if value}


def _retention_of(callback: ModelCheckpoint, *, validates: bool) -> dict[str, Any]:
    name, count = callback.monitor, callback.save_top_k
    if name is None or count == 0:
        return {}
    if name in _COUNTERS:
        return {"keep_last": count} if count > 0 else {}
    # Nothing has been logged yet, so only the name tells where its value will come from.
    phase = "val" if validates and _VALIDATION_NAME.search(name) else "epoch"
    return {"monitor": join_name(phase, name), "mode": callback.mode, "keep_best": max(count, 1)}
