"""The plugin: its options, and the hooks that call its parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import traincore
from traincore import ConfigError, Outcome, Run, hookimpl, option
from traincore_monitor._memory import memory_in_use
from traincore_monitor._non_finite import NonFiniteCheck
from traincore_monitor._optimizer_hook import OPTIMIZER_HOOK
from traincore_monitor._optimizers import Measurement, OptimizerMetrics
from traincore_monitor._step_timer import StepTimer
from traincore_monitor._tensors import histogram, named_tensors
from traincore_monitor._watchdog import Watchdog


@dataclass(kw_only=True)
class Monitor:
    """Logs learning rates, gradients, speed and memory, and watches for trouble."""

    every: int | None = option(
        10, help="Log the numbers at step 1 and every N steps. None logs none.", at_least=1
    )
    histograms_every: int | None = option(
        None, help="Log histograms of the weights and gradients every N steps.", at_least=1
    )
    stall_seconds: float | None = option(
        600, help="Alert when no step or evaluation batch ends for this long.", at_least=0.01
    )
    non_finite: Literal["alert", "stop", "ignore"] = option(
        "alert", help="What to do when a loss or a weight is NaN or infinite."
    )
    losses: Sequence[str] = option(("loss",), help="The names that the steps log losses under.")

    def __post_init__(self) -> None:
        self._is_in_use = False

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if self._is_in_use:
            raise ConfigError(
                "This Monitor is in use by another open Run. Give each run its own Monitor, or "
                "name the plugin as 'monitor'."
            )
        self._timer = StepTimer()
        self._check: NonFiniteCheck | None = None
        self._optimizers = OptimizerMetrics(run)
        self._watchdog = Watchdog(self.stall_seconds, run.alert) if self.stall_seconds else None
        OPTIMIZER_HOOK.add(self._optimizers)
        self._is_in_use = True
        self._must_join_ranks = run.world_size > 1 and run.is_on_all_ranks(self)

    @hookimpl
    def on_step_start(self, run: Run) -> None:
        if self._must_join_ranks:  # not earlier, because the model may not be on its device
            self._must_join_ranks = False
            self._optimizers.join_ranks(self.every)
        if self._check is None and self.non_finite != "ignore":
            self._check = NonFiniteCheck(run, self.losses, stops=self.non_finite == "stop")
            self._timer.drop_wait()
        if self._check:
            self._check.start_step()
        self._optimizers.start_step(
            numbers=self._wants_numbers(run), histograms=self._wants_histograms(run)
        )

    @hookimpl(tryfirst=True)
    def on_batch_start(self, run: Run) -> None:
        if run.phase == "train":
            self._timer.start_batch(starts_pass=run.batch == 0)

    @hookimpl(trylast=True)
    def on_batch_end(self, run: Run) -> None:
        if run.phase == "train":
            self._timer.end_batch()
        if self._watchdog:
            self._watchdog.note_progress()

    @hookimpl(trylast=True)  # so that other plugins' time does not count as waiting for data
    def on_step_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._timer.end_step()
        measurements = self._optimizers.end_step()
        if self._wants_numbers(run):
            numbers = self._timer.take_means() | memory_in_use()
            measurements |= {name: Measurement(value) for name, value in numbers.items()}
        if self._wants_histograms(run):
            for name, parameter in named_tensors(run.state, buffers=False):
                measurements[f"weights/{name}"] = Measurement(histogram(parameter))
        for name, (value, weight) in measurements.items():
            if name not in metrics:  # a value that the script logged has priority
                run.log({name: value}, weight)
        if self._check:
            self._check.end_step(metrics)
        self._timer.start_wait()

    @hookimpl(tryfirst=True)
    def on_evaluation_start(self) -> None:
        self._timer.pause()

    @hookimpl(trylast=True)
    def on_evaluation_end(self) -> None:
        self._timer.resume()

    @hookimpl
    def on_epoch_end(self, run: Run) -> None:
        self._check_pending_losses(run)

    @hookimpl
    def on_checkpoint_start(self) -> None:
        self._timer.drop_wait()
        if self._check:
            self._check.check_before_save()

    @hookimpl
    def on_run_end(self, run: Run, outcome: Outcome) -> None:
        self._is_in_use = False
        OPTIMIZER_HOOK.remove(self._optimizers)
        if self._watchdog:
            self._watchdog.close()
        if outcome in ("completed", "stopped"):  # after a failure, reading from the GPU may hang
            self._check_pending_losses(run)
        del self._optimizers, self._watchdog, self._check  # they hold the run, and so its model

    def _wants_numbers(self, run: Run) -> bool:
        return self.every is not None and (run.step % self.every == 0 or run.step == 1)

    def _wants_histograms(self, run: Run) -> bool:
        every = self.histograms_every  # only rank 0's media are kept
        return every is not None and run.step % every == 0 and run.rank == 0

    def _check_pending_losses(self, run: Run) -> None:
        if self._check is None:
            return
        self._check.read_losses()
        if run.world_size > 1:  # only a pipeline's last stage has a loss, but all get the means
            prefix = "epoch/"
            if not (means := {n.removeprefix(prefix) for n in run.metrics if n.startswith(prefix)}):
                return
            self._check.never_logged -= means
        while self._check.never_logged:
            traincore.warn(
                f"the monitor watches {self._check.never_logged.pop()!r}, which no step has "
                "logged so far. Set its option 'losses' to the names of your losses, or to []."
            )
