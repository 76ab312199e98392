"""All that relies on private names of transformers. It was tested with version 5.27.

The Trainer works out where to resume before it calls any callback, and saves and loads in private
methods, so public names are not enough.
"""

import inspect
from functools import partial
from typing import Any

import transformers
from transformers.trainer_utils import TrainOutput, has_length

from traincore import ConfigError
from traincore_transformers._training import Training

TESTED_VERSION = "5.27"

# The methods of `transformers.Trainer` that are overridden or called, with the parameters used.
METHODS = {
    "get_batch_samples": "epoch_iterator num_batches device",
    "get_resumed_dataloader": "dataloader num_batches",
    "set_initial_training_values": "args dataloader",
    "store_flos": "",
    "_evaluate": "",
    "_finalize_training": "",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs",
    "_load_best_model": "",
    "_load_rng_state": "",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": "epoch train_dataloader resume_from_checkpoint epochs_trained "
    "steps_trained_in_current_epoch",
    "_save_checkpoint": "",
}

# The sums from which the Trainer makes its next logs.
RUNNING_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
TRL_RUNNING_SUMS = ("_metrics", "_total_train_tokens")


def check_transformers() -> None:
    """Raise `ConfigError` if the installed Trainer lacks a method or a parameter in `METHODS`."""
    for name, parameters in METHODS.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or set(parameters.split()) - set(inspect.signature(method).parameters):
            raise _incompatible(f"{name}({', '.join(parameters.split())})")


def _incompatible(missing: str) -> ConfigError:
    return ConfigError(
        f"transformers {transformers.__version__} has no Trainer.{missing}, which traincore "
        f"relies on. Install the tested version: pip install 'transformers=={TESTED_VERSION}.*'"
    )


class PrivateOverrides(transformers.Trainer):
    """Sends the Trainer's resuming, saving and loading to the `Training` that is under way."""

    _training: Training
    _train_loader: Any
    _prepared: tuple[Any, Any]

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._train_loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, num_update_steps_per_epoch: int, num_train_epochs: int, *rest: Any
    ) -> tuple[int, int]:
        """Prepare the model early, because only the restored run knows the epoch to return."""
        super()._init_training_state(max_steps, num_update_steps_per_epoch, num_train_epochs, *rest)
        self._prepared = super()._prepare_for_training(max_steps, self._train_loader, None)
        del self._train_loader
        loader = self._prepared[1]
        is_trl = any(cls.__module__.startswith("trl.") for cls in type(self).__mro__)
        self._training.open(
            loader,
            num_train_epochs,
            num_update_steps_per_epoch if has_length(loader) else None,
            RUNNING_SUMS + (TRL_RUNNING_SUMS if is_trl else ()),
        )
        return self._training.run.finished_epochs, 0

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        prepared, self._prepared = self._prepared, (None, None)
        return prepared

    def _run_epoch(self, **arguments: Any) -> None:
        for name in RUNNING_SUMS:
            if not hasattr(self, name):
                raise _incompatible(name)
        run_epoch = super()._run_epoch

        def train(loader: Any, batches_done: int) -> None:
            # Any checkpoint's name makes the Trainer count from `batches_done`. It reads no file,
            # because the next two methods do nothing.
            resuming = {
                "resume_from_checkpoint": "traincore",
                "epochs_trained": arguments["epoch"],
                "steps_trained_in_current_epoch": batches_done,
            }
            run_epoch(**arguments | resuming | {"train_dataloader": loader})

        self._training.loop.run_epoch(train)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The run has its own way to the loader's position."""
        return dataloader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The run has restored the generators."""

    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """This also sees the evaluations of a subclass that replaces `evaluate`."""
        if self._training.loop.is_repeating_start:  # `eval_on_start` is in the history already
            return {}
        evaluate = partial(super()._evaluate, *args, **kwargs)
        return self._training.evaluations.record("eval", evaluate)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.store_flos()
        self._training.run.request_checkpoint(on_all_ranks=True)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Report the mean loss of the whole run, where the Trainer takes that of this attempt."""
        self._training.loop.begin()
        self._training.find_best_checkpoint()
        loss = (self._total_loss_scalar + self._tr_loss.item()) / max(self.state.global_step, 1)
        self._training.corrections["train_loss"] = loss
        output: TrainOutput = super()._finalize_training(*args, **kwargs)
        return output._replace(training_loss=loss)

    def _load_best_model(self) -> None:
        self._training.load_best_model()
