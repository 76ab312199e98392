"""Keeping the run's epochs and steps in time with the Trainer's own loop.

A step begins when its batches have been fetched, and ends just before the next fetch. So all that
the Trainer does after the update (logging, evaluating, asking for a save) is inside the step.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from copy import deepcopy
from typing import Any

from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from traincore import ConfigError, Run
from traincore_transformers._state import TrainerProgress

TRAINER_ENTRIES = ("trainer", "callbacks")
"""The entries of the run's state that hold the Trainer's counters and its callbacks' state."""

_STOP_REASON = "a callback stopped training"


class TrainerLoop(TrainerCallback):
    """Opens and ends the run's epochs, passes and steps. It must be the first callback."""

    def __init__(
        self, trainer: Trainer, run: Run, loader: Any, epochs: int, steps_per_epoch: int | None
    ) -> None:
        self._trainer = trainer
        self._run = run
        self._progress: TrainerProgress = run.state["trainer"]
        self._steps_per_epoch = steps_per_epoch
        self._batch_count = None if steps_per_epoch is None else len(loader)
        self._pass, self._step = ExitStack(), ExitStack()
        added = run.add_loader("train", loader, can_skip=False)
        self._loader = EpochLoader(loader, added, self._progress)
        self._epochs = run.epochs(epochs)
        self._epoch: int | None = None
        self._has_begun = self._is_stopped = False
        self._restored = {
            name: deepcopy(run.state[name].state_dict()) for name in TRAINER_ENTRIES if run.resumed
        }

    @property
    def is_repeating_start(self) -> bool:
        """Whether the Trainer is at its start, which an earlier attempt has already run."""
        return self._run.resumed and not self._has_begun

    def begin(self) -> None:
        """Go to the first unfinished epoch, if there is one. Later calls do nothing."""
        if self._has_begun:
            return
        self._has_begun = True
        for name, state in self._restored.items():  # the Trainer and `on_train_begin` reset them
            self._run.state[name].load_state_dict(state)
        if any(map(_is_out_of_patience, self._trainer.callback_handler.callbacks)):
            self._run.request_stop(_STOP_REASON)
        self._epoch = next(self._epochs, None)

    def run_epoch(self, train: Callable[[Any, int], None]) -> None:
        """Run the open epoch and go to the next. `train` takes a loader and the batches done."""
        trainer, progress = self._trainer, self._progress
        if self._epoch is not None:
            with self._pass:
                self._pass.enter_context(self._run.train_pass(self._steps_per_epoch))
                self._pass.enter_context(closing(self._loader))
                self._pass.enter_context(self._step)
                if self._run.stopping:
                    self._stop()
                if self._has_work():
                    train(self._loader, progress.batches_done)
                    progress.is_epoch_over = self._is_pass_whole()
                    self._pass_on_stop()
            progress.reset_epoch()
            self._epoch = next(self._epochs, None)
        trainer.control.should_training_stop |= self._epoch is None

    def end_step(self) -> bool:
        """End the open step, if any. Returns whether the Trainer may fetch the next."""
        if not self._is_stopped:
            self._check_step_count()
            self._step.close()
        if self._is_stopped or self._run.stopping:
            self._stop()
        return not self._is_stopped

    def begin_step(self, batches: list[Any], asked: int) -> None:
        progress = self._progress
        progress.batches_done += len(batches)
        progress.has_data = len(batches) == asked and progress.batches_done != self._batch_count
        if batches:
            self._step.enter_context(self._run.train_step(batches[0] if asked == 1 else batches))

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.begin()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        """End the pass before the code of the epoch's end, unless that belongs to the last step."""
        trainer = self._trainer
        self._pass_on_stop()
        self._progress.has_data &= not trainer.control.should_epoch_stop
        if self._is_pass_whole():
            self._loader.close()  # before the step is saved, or a resume would go on with it
            keeps_step_open = trainer.args.logging_strategy == "epoch"
        else:  # the epoch stays unfinished, so its last step is the last chance to save
            keeps_step_open = self._is_finished()
        if not keeps_step_open:
            self._pass.close()

    def _has_work(self) -> bool:
        """False if the checkpoint holds all of this epoch, or a stop came before its first step."""
        progress = self._progress
        if progress.is_epoch_over or (self._is_finished() and not self._is_pass_whole()):
            return False
        return progress.batches_done > 0 or not self._is_stopped

    def _is_pass_whole(self) -> bool:
        return not self._progress.has_data

    def _is_finished(self) -> bool:
        return self._trainer.state.global_step >= self._trainer.state.max_steps

    def _stop(self) -> None:
        """Stop the Trainer, because the run is stopping."""
        self._pass.close()
        self._is_stopped = self._trainer.control.should_training_stop = True
        self._loader.is_stopped = True

    def _pass_on_stop(self) -> None:
        """Stop the run, if a callback has stopped the Trainer."""
        trainer, run = self._trainer, self._run
        if trainer.control.should_training_stop and not self._is_stopped:
            if not (self._is_finished() and (run.stopping or self._is_pass_whole())):
                # `on_substep_end` can stop a step before its update, where nothing can be saved.
                run.request_stop(_STOP_REASON, save=run.step == trainer.state.global_step)
        else:
            self._check_step_count()

    def _check_step_count(self) -> None:
        if self._run.step != self._trainer.state.global_step:
            raise ConfigError(
                f"The Trainer is at step {self._trainer.state.global_step}, but the run counted "
                f"{self._run.step}. A subclass that overrides get_batch_samples must call super(), "
                "and a callback may end an epoch only after a whole step."
            )


class EpochLoader:
    """Stands in for the training loader, and gives what is left of the open epoch."""

    def __init__(self, loader: Any, added: Iterable[Any], progress: TrainerProgress) -> None:
        self.is_stopped = False
        self._loader = loader
        self._added = added
        self._progress = progress
        self._batches: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        if self.is_stopped or not self._progress.has_data:
            return iter(())
        self._batches = batches = iter(self._added)
        return batches

    def close(self) -> None:
        """The Trainer never asks for the batch after the last, so its iterator would stay open."""
        if self._batches is not None:
            self._batches.close()
        self._batches = None


def _is_out_of_patience(callback: object) -> bool:
    return isinstance(callback, EarlyStoppingCallback) and (
        callback.early_stopping_patience_counter >= max(callback.early_stopping_patience, 1)
    )
