"""The plugin: its options, and the hooks that tie its parts to a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import traincore
from traincore import Outcome, Run, hookimpl, option
from traincore_monitor._guard import Guard
from traincore_monitor._memory import memory_in_use
from traincore_monitor._pace import Pace
from traincore_monitor._tensors import histogram, named_tensors
from traincore_monitor._updates import Reading, Updates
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

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._pace = Pace()
        self._guard: Guard | None = None
        self._updates = Updates(run)
        self._watchdog = Watchdog(self.stall_seconds, run.alert) if self.stall_seconds else None

    @hookimpl
    def on_step_start(self, run: Run) -> None:
        if self._guard is None and self.non_finite != "ignore":
            self._guard = Guard(run, self.losses, stops=self.non_finite == "stop")
            self._pace.drop_wait()
        if self._guard:
            self._guard.start_step()
        self._updates.watch(
            numbers=self._wants_numbers(run), histograms=self._wants_histograms(run)
        )

    @hookimpl(tryfirst=True)
    def on_batch_start(self, run: Run) -> None:
        if run.phase == "train":
            self._pace.start_batch(opens_pass=run.batch == 0)

    @hookimpl(trylast=True)
    def on_batch_end(self, run: Run) -> None:
        if run.phase == "train":
            self._pace.end_batch()
        if self._watchdog:
            self._watchdog.feed()

    @hookimpl(trylast=True)  # so that other plugins' time is not taken for a wait for data
    def on_step_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._pace.end_step()
        readings = self._updates.take()
        if self._wants_numbers(run):
            numbers = self._pace.take() | memory_in_use()
            readings |= {name: Reading(value) for name, value in numbers.items()}
        if self._wants_histograms(run):
            for name, parameter in named_tensors(run.state, buffers=False):
                readings[f"weights/{name}"] = Reading(histogram(parameter))
        for name, (value, weight) in readings.items():
            if name not in metrics:  # the script's own value stands
                run.log({name: value}, weight)
        if self._guard:
            self._guard.end_step(metrics)
        self._pace.start_wait()

    @hookimpl(tryfirst=True)
    def on_evaluation_start(self) -> None:
        self._pace.pause()

    @hookimpl(trylast=True)
    def on_evaluation_end(self) -> None:
        self._pace.resume()

    @hookimpl
    def on_epoch_end(self) -> None:
        self._settle_losses()

    @hookimpl
    def on_checkpoint_start(self) -> None:
        self._pace.drop_wait()
        if self._guard:
            self._guard.check_before_save()

    @hookimpl
    def on_run_end(self, outcome: Outcome) -> None:
        self._updates.close()
        if self._watchdog:
            self._watchdog.close()
        if outcome in ("completed", "stopped"):  # else the device may never answer
            self._settle_losses()

    def _wants_numbers(self, run: Run) -> bool:
        return self.every is not None and (run.step % self.every == 0 or run.step == 1)

    def _wants_histograms(self, run: Run) -> bool:
        return self.histograms_every is not None and run.step % self.histograms_every == 0

    def _settle_losses(self) -> None:
        if self._guard is None:
            return
        self._guard.read_losses()
        while self._guard.never_logged:
            traincore.warn(
                f"the monitor watches {self._guard.never_logged.pop()!r}, which no step has logged "
                "so far. Set its option 'losses' to the names of your losses, or to []."
            )
