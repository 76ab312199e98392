"""What the module, the callbacks, the data module and the precision plugin put in a checkpoint.

Their hooks see a dict with Lightning's usual keys. The run saves the model, the optimizers and the
schedulers as entries of their own, so only what the hooks added or replaced is kept from it.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import lightning
from lightning.pytorch import Trainer

from traincore_lightning._compat import callbacks_of, datamodule_of, progress_as_in_checkpoints


def capture(trainer: Trainer) -> dict[str, Any]:
    module, datamodule = trainer.lightning_module, datamodule_of(trainer)
    live = _live_parts(trainer)
    weights = dict(live["state_dict"])
    states = {callback.state_key: callback.state_dict() for callback in callbacks_of(trainer)}
    checkpoint = live | {"callbacks": {key: state for key, state in states.items() if state}}
    for owner in (trainer.precision_plugin, datamodule):
        if owner is not None and (state := owner.state_dict()):
            checkpoint[type(owner).__qualname__] = state
    trainer.precision_plugin.on_save_checkpoint(checkpoint)
    for callback in callbacks_of(trainer):
        callback.on_save_checkpoint(trainer, module, checkpoint)
    module.on_save_checkpoint(checkpoint)
    # A hook may swap the weights for others, as `WeightAveraging` does, or drop some of them.
    copies = {key: list(value) for key, value in checkpoint.items() if _is_part_of(weights, value)}
    unneeded = (live.keys() - {"state_dict"}) | copies.keys() | {"callbacks"}
    return {
        "callbacks": checkpoint.get("callbacks", {}),
        "added": {key: value for key, value in checkpoint.items() if key not in unneeded},
        "copies_of_weights": copies,
    }


def restore(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    """Call the hooks in Lightning's order. The model already has the checkpoint's weights."""
    module, datamodule = trainer.lightning_module, datamodule_of(trainer)
    checkpoint = _live_parts(trainer)
    weights = checkpoint["state_dict"]
    for key, names in saved["copies_of_weights"].items():
        checkpoint[key] = {name: weights[name] for name in names}
    checkpoint |= deepcopy({"callbacks": saved["callbacks"], **saved["added"]})
    module.on_load_checkpoint(checkpoint)
    if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
    for callback in callbacks_of(trainer):
        callback.on_load_checkpoint(trainer, module, checkpoint)
    for callback in callbacks_of(trainer):
        if state := checkpoint["callbacks"].get(callback.state_key):
            callback.load_state_dict(state)
    precision = trainer.precision_plugin
    precision.on_load_checkpoint(checkpoint)
    if type(precision).__qualname__ in checkpoint:
        precision.load_state_dict(checkpoint[type(precision).__qualname__])


def _live_parts(trainer: Trainer) -> dict[str, Any]:
    """The keys of a Lightning checkpoint that the run's other entries can supply."""
    parts = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": trainer.lightning_module.state_dict(),
        "loops": progress_as_in_checkpoints(trainer),
        "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
    }
    for owner in (trainer.lightning_module, datamodule_of(trainer)):
        if owner is not None and owner.hparams:
            parts[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(owner.hparams)
    return parts


def _is_part_of(weights: Mapping[str, Any], value: object) -> bool:
    if not isinstance(value, dict) or not value:
        return False
    return all(key in weights and each is weights[key] for key, each in value.items())
