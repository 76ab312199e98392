"""One call of `fit`: Lightning's loops, run inside the run's epochs, passes and steps."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.seed import isolate_rng

import traincore
from traincore import Outcome, Run
from traincore_lightning import _hook_state as hook_state
from traincore_lightning._checkpoint_files import CheckpointFiles
from traincore_lightning._checks import name_obstacles
from traincore_lightning._compat import FitLoops, callbacks_of
from traincore_lightning._loaders import StandIns
from traincore_lightning._run_setup import DeferredState, entries_of, make_run
from traincore_lightning._saving import adopt_checkpoint_settings, check_storable, is_plain


class Fit:
    """Opens the run, drives Lightning's loops, and brings them back to a checkpoint's position.

    A step lasts from the first batch of an accumulation group until Lightning has finished with
    the last. A validation that is due inside the epoch is a part of its step. The one after the
    epoch's last batch follows the pass.
    """

    _run: Run
    _files: CheckpointFiles

    def __init__(self, trainer: Trainer, run_arguments: Mapping[str, Any]) -> None:
        self.open_run: Run | None = None
        self.outcome: Outcome | None = None
        self._trainer = trainer
        self._run_arguments = run_arguments
        self._loops = FitLoops(trainer, self)
        self._state = DeferredState(self._capture)
        self._run_exit = ExitStack()
        self._step_exit = ExitStack()
        self._loaders: dict[str, StandIns] = {}
        self._monitor: str | None = None
        self._resume: Mapping[str, Any] | None = None  # until its position is reached
        self._epoch_start: Mapping[str, Any] | None = None  # the counters, while in an epoch
        self._is_in_step = self._is_last_batch_unfinished = self._has_ended_pass = False
        self._is_halted = self._has_warned_of_batches = False
        self._validated_step: int | None = None
        self._before_validation: dict[str, torch.Tensor] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._loops.patched(), self._run_exit:
            yield

    def note_lightning_checkpoint(self, path: str | os.PathLike[str]) -> None:
        if self.open_run is not None:
            self._files.note_written(path)
        if self._epoch_start is not None:
            self._run.request_checkpoint()

    # Opening and closing

    def open(self) -> None:
        if self._loaders:
            return
        name_obstacles(self._trainer)
        self._run = run = make_run(self._trainer, self._run_arguments, self._state)
        self._monitor = adopt_checkpoint_settings(run, self._trainer)
        self._loaders = {phase: StandIns(run, phase) for phase in ("train", "val")}
        self._files = CheckpointFiles(self._trainer, run.folder)
        self._run_exit.enter_context(self._files.installed())
        self._loops.register_signal_handlers()
        self._run_exit.callback(self._note_closed)
        self.open_run = self._run_exit.enter_context(run)
        if run.resumed:
            self._resume = self._state.loaded
            self._loaders["train"].is_muted = True

    def _note_closed(self) -> None:
        self.open_run, self.outcome = None, self._run.outcome

    def restore_training_state(self, from_ckpt_path: Callable[[], None]) -> None:
        self.open()
        for name, entry in entries_of(self._trainer).items():
            self._run.add_state(name, entry)
        if self._resume is not None:
            self._restore(self._resume)  # for `on_train_start`, which may need what was saved
        elif self._trainer.ckpt_path:
            traincore.warn(
                f"the run starts from {self._trainer.ckpt_path}, which has no random generators "
                "and no loader's position, so that start is not exact. Once the run has a "
                "checkpoint of its own, ckpt_path is ignored."
            )
            from_ckpt_path()

    def run_sanity_check(self, check: Callable[[], None]) -> None:
        if self._resume is None:
            check()
        else:
            self._loops.reload_validation_data(self._resume["loops"])

    def set_up_training_data(self, set_up: Callable[[], None]) -> None:
        if self._resume is None or self._trainer.train_dataloader is not None:
            set_up()
            return
        counters = self._resume["epoch_start"] or self._resume["loops"]["counters"]
        with self._loops.as_when_training_data_was_loaded(counters):
            set_up()

    def stand_ins(self, phase: str, loaders: Sequence[Any]) -> Sequence[Any]:
        return self._loaders[phase].for_loaders(loaders)

    # Training

    def run_training(self) -> None:
        run, loops = self._run, self._loops
        with self._run_exit:
            loops.set_up_data()
            if self._resume is None and loops.has_nothing_to_train():
                return
            # An empty loop marks where training begins. A resume undoes what later code repeats.
            list(run.epochs(0))
            loops.start_training()
            if self._resume is None:
                self._state.is_live = True
                run.call_later(self._check_state_can_be_saved, at_step=1)
            elif self._resume["epoch_start"] is None:
                list(run.epochs(run.finished_epochs))
                self._arrive(self._resume)
            while self._resume is not None or not (self._is_halted or loops.is_training_done()):
                self._run_epoch()
            loops.finish_training()
            if loops.is_stopped_early():
                run.request_stop("trainer.should_stop was set", save=False)

    def _run_epoch(self) -> None:
        run, loops, resume = self._run, self._loops, self._resume
        if resume is not None:
            loops.restore_counters(resume["epoch_start"])
        with run.train_epoch(self._epochs_in_all()):
            self._epoch_start = loops.counters()
            loops.start_epoch()
            with run.train_pass(self._steps_in_pass()):
                if resume is None:
                    self._has_ended_pass = False
                    loops.start_pass()
                else:
                    self._arrive(resume)
                    self._continue_pass(resume)
                with self._trainer.profiler.profile("run_training_epoch"):  # type: ignore[attr-defined]
                    self._run_steps()
            self._loaders["train"].close()
            if self._is_last_batch_unfinished:
                self._is_last_batch_unfinished = False
                loops.finish_batch()
            loops.finish_epoch()
            self._epoch_start = None
            if not self._has_ended_pass:
                # Lightning ends an epoch that was cut short. To train on, resume from its step.
                run.cancel_checkpoint()
            elif self._is_at_limit():
                run.request_checkpoint(on_all_ranks=True)
        self._is_halted |= run.stopping

    def _run_steps(self) -> None:
        loops = self._loops
        with self._step_exit:
            while not (self._is_halted or self._has_ended_pass or loops.is_pass_done()):
                if not loops.run_batch():
                    self._has_ended_pass = True
                elif self._is_in_step and loops.was_last_batch():
                    self._has_ended_pass = self._is_last_batch_unfinished = True
                else:
                    loops.finish_batch()
                    if loops.is_accumulating() and not self._is_at_limit():
                        continue
                if self._is_in_step:
                    self._end_step()
        self._has_ended_pass |= loops.was_last_batch()

    def on_training_batch(self, batch: object) -> None:
        if not self._is_in_step:
            self._step_exit.enter_context(self._run.train_step(batch))
            self._is_in_step = True

    def _end_step(self) -> None:
        run = self._run
        if self._has_ended_pass:
            self._loaders["train"].close()
        elif not is_plain(self._loops.batches_read_ahead()):
            self._forgo_checkpoint()
        elif self._is_at_limit():
            run.request_checkpoint(on_all_ranks=True)
        self._is_in_step = False
        self._step_exit.close()
        self._is_halted = run.stopping

    def _forgo_checkpoint(self) -> None:
        self._run.cancel_checkpoint()
        if not self._has_warned_of_batches:
            self._has_warned_of_batches = True
            traincore.warn(
                "checkpoints are saved only at the end of an epoch. Lightning reads one batch "
                "ahead in a loader with no length, and this batch cannot be stored. Give the "
                "loader a length, or make batches of tensors in dicts, lists and tuples."
            )

    def _is_at_limit(self) -> bool:
        trainer = self._trainer
        return (
            0 <= trainer.max_steps <= trainer.global_step
            or (trainer.should_stop and self._loops.is_stopped_early())
            or 0 <= (trainer.max_epochs or -1) <= trainer.current_epoch
        )

    def _epochs_in_all(self) -> int | None:
        limit = self._trainer.max_epochs
        if limit is None or limit < 0:
            return None
        return max(limit - self._trainer.current_epoch, 1) + self._run.finished_epochs

    def _steps_in_pass(self) -> int | None:
        batches = self._trainer.num_training_batches
        if math.isinf(batches):
            return None
        return math.ceil(batches / self._trainer.accumulate_grad_batches)

    # Validation and logging

    def run_validation(self, validate: Callable[[], Any]) -> Any:
        with self._evaluation():
            results = validate()
            self._loaders["val"].close()
        return results

    @contextmanager
    def _evaluation(self) -> Iterator[None]:
        if self._trainer.sanity_checking:
            yield
            return
        with self._run.evaluation("val"):
            self._validated_step = self._run.step
            self._before_validation = dict(self._trainer.callback_metrics)
            yield

    def on_log(self, name: str, value: torch.Tensor, weight: int) -> None:
        if not self._trainer.sanity_checking:
            self._run.log({name: value}, weight)

    def on_results(self, reduced: dict[str, torch.Tensor], names: set[str]) -> None:
        if self._epoch_start is None:
            return
        phase, name = traincore.split_name(self._monitor or "")
        if phase != self._run.phase or name in names:
            self._run.log(reduced)
        else:
            self._run.log({**reduced, **self._monitored_value(phase, name, names)})

    def _monitored_value(self, phase: str, name: str, names: set[str]) -> dict[str, Any]:
        """Lightning knows a metric by one name in all phases, and as NAME_step and NAME_epoch."""
        value = self._trainer.callback_metrics.get(name)
        if phase == "val":
            # A name that only sounds like a validation's gives no score, and must not be an error.
            return {name: math.nan if value is self._before_validation.get(name) else value}
        is_fresh = self._validated_step == self._run.step or name.rpartition("_")[0] in names
        return {name: value} if is_fresh and value is not None else {}

    # Saving and restoring

    def _capture(self) -> dict[str, Any]:
        state = hook_state.capture(self._trainer)
        state |= {
            "callbacks": self._files.portable(state["callbacks"]),
            "checkpoint_files": self._files.names(),
            "loops": self._files.portable(self._loops.capture()),
            "epoch_start": self._epoch_start,
            "stopped_with": self._limits() if self._trainer.should_stop else None,
        }
        if self._epoch_start is None:
            return state
        return state | {
            "has_ended_pass": self._has_ended_pass,
            "is_last_batch_unfinished": self._is_last_batch_unfinished,
            "open_loaders": [each.is_open for each in self._loaders["train"]],
            "fetcher": self._loops.capture_fetcher(),
        }

    def _check_state_can_be_saved(self) -> None:
        check_storable(self._run, hook_state.capture(self._trainer))

    def _restore(self, saved: Mapping[str, Any]) -> None:
        callbacks = self._files.local(saved["callbacks"])
        self._files.restore(saved["checkpoint_files"], callbacks)
        self._loops.restore(self._files.local(saved["loops"]))
        hook_state.restore(self._trainer, {**saved, "callbacks": callbacks})

    def _arrive(self, saved: Mapping[str, Any]) -> None:
        """The run is at the checkpoint's position. Undo what hooks have repeated on the way."""
        self._is_halted = self._run.stopping
        with isolate_rng():
            self._restore(saved)
        self._trainer.should_stop = saved["stopped_with"] == self._limits()
        self._resume, self._state.is_live, self._loaders["train"].is_muted = None, True, False

    def _continue_pass(self, saved: Mapping[str, Any]) -> None:
        self._has_ended_pass = saved["has_ended_pass"]
        self._is_last_batch_unfinished = saved["is_last_batch_unfinished"]
        if not (self._has_ended_pass or self._is_halted):
            with self._loaders["train"].only(saved["open_loaders"]):
                self._loops.continue_pass(saved["fetcher"])

    def _limits(self) -> list[Any]:
        """A run that stopped early stays stopped until one of these changes."""
        trainer = self._trainer
        timers = [it for it in callbacks_of(trainer) if isinstance(it, Timer)]
        durations = [round((it.time_remaining() or 0) + it.time_elapsed()) for it in timers]
        return [trainer.max_epochs, trainer.max_steps, *durations]
