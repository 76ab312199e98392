"""One call of `train`: opening the `Run` on the Trainer's state, and finding the best model."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import ProgressCallback, Trainer

import traincore
from traincore import ConfigError, Run
from traincore_transformers._evaluations import Evaluations
from traincore_transformers._loop import TrainerLoop
from traincore_transformers._run_arguments import run_arguments
from traincore_transformers._state import CallbackStates, TrainerProgress


class Training(ExitStack):
    """Lives for one call of `train`. Leaving it closes the run."""

    run: Run
    loop: TrainerLoop
    evaluations: Evaluations

    def __init__(self, trainer: Trainer, given: Mapping[str, Any]) -> None:
        super().__init__()
        self.is_open = False
        self.corrections: dict[str, float] = {}
        """Values that replace the Trainer's own in its next logs."""
        self._trainer = trainer
        self._given = given
        self._makes_optimizer = getattr(trainer, "optimizer", None) is None

    def open(
        self, loader: Any, epochs: int, steps_per_epoch: int | None, attributes: Iterable[str]
    ) -> None:
        """Enter the run, which restores the state, with these attributes of the Trainer."""
        trainer = self._trainer
        arguments = run_arguments(trainer.args, self._given)
        arguments["state"] = self._state(attributes, arguments.get("state") or {})
        last_step = trainer.state.max_steps
        if steps_per_epoch is None or last_step % steps_per_epoch:
            # The last epoch stays unfinished, so that a later start can be asked for more steps.
            limit = arguments.get("max_steps")
            if limit is None or (isinstance(limit, int) and limit > last_step):
                arguments["max_steps"] = last_step
        run = Run(**arguments)
        self._check_plugins(run)
        self.run = self.enter_context(run)
        self.loop = TrainerLoop(trainer, self.run, loader, epochs, steps_per_epoch)
        self.evaluations = Evaluations(self.run)
        self._arrange_callbacks()
        self.is_open = True
        self.callback(setattr, self, "is_open", False)

    def has_saved_own_optimizer(self) -> bool:
        """Whether this call made the optimizer, and the next call will restore it."""
        if not (self._makes_optimizer and hasattr(self, "loop")):
            return False
        folder = Path(self._trainer.args.output_dir).expanduser().absolute()
        return folder == self.run.folder and bool(self.run.checkpoints())

    def find_best_checkpoint(self) -> None:
        """Set `best_model_checkpoint`, which the Trainer loads for `load_best_model_at_end`."""
        trainer, state = self._trainer, self._trainer.state
        if state.best_global_step is None:
            return
        self.run.checkpoints()  # waits for the last commit, which only rank 0 makes
        trainer.accelerator.wait_for_everyone()
        paths = {checkpoint.step: str(checkpoint.path) for checkpoint in self.run.checkpoints()}
        state.best_model_checkpoint = paths.get(state.best_global_step)
        is_lost = state.best_global_step not in (*paths, state.global_step)
        if is_lost and trainer.args.load_best_model_at_end:
            traincore.warn(
                f"the best model, of step {state.best_global_step}, is in none of this run's "
                "checkpoints, so the last weights stay. Leave the checkpoint plugin's options "
                "monitor and keep_best to the Trainer."
            )

    def load_best_model(self) -> None:
        trainer = self._trainer
        assert trainer.state.best_model_checkpoint is not None
        traincore.load(trainer.state.best_model_checkpoint, {"model": trainer.model_wrapped})

    def _check_plugins(self, run: Run) -> None:
        args = self._trainer.args
        has_store = run.plugin_manager.hook.save_checkpoint.get_hookimpls()
        if args.load_best_model_at_end and not has_store:
            raise ConfigError(
                "load_best_model_at_end needs checkpoints, but no plugin stores them. Add "
                "'checkpoint' to the plugins in traincore=, or use extra_plugins."
            )
        # The Trainer filters NaN out of its loss, and may log none for whole epochs, of which the
        # monitor would warn. The monitor still checks the weights.
        monitor = run.plugins.get("monitor")
        if args.logging_nan_inf_filter and getattr(monitor, "losses", None) == ("loss",):
            monitor.losses = ()  # type: ignore[union-attr]

    def _state(self, attributes: Iterable[str], users: Mapping[str, object]) -> dict[str, object]:
        trainer = self._trainer
        state = {
            "model": trainer.model_wrapped,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "trainer": TrainerProgress(trainer, attributes),
            "callbacks": CallbackStates(trainer.callback_handler.callbacks),
        }
        if taken := [name for name in users if name in state]:
            raise ConfigError(
                f"traincore= has the state {taken[0]!r}, which the Trainer saves itself. "
                "Leave it out, or choose another name."
            )
        return {name: thing for name, thing in state.items() if thing is not None} | dict(users)

    def _arrange_callbacks(self) -> None:
        """Until the run closes, the loop comes first, and the console's bar is the only one."""
        callbacks = self._trainer.callback_handler.callbacks
        for index, callback in reversed(list(enumerate(callbacks))):
            if type(callback) is ProgressCallback and "console" in self.run.plugins:
                self.callback(callbacks.insert, index, callbacks.pop(index))
        for callback in (self.evaluations, self.loop):
            callbacks.insert(0, callback)
            self.callback(callbacks.remove, callback)
