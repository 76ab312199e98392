"""The step, epoch and batch that a run has reached."""

import time
from dataclasses import dataclass
from typing import TypeVar

from traincore._types.events import PassEnded, PassStarted, Progress

PassEvent = TypeVar("PassEvent", PassStarted, Progress, PassEnded)


@dataclass(slots=True)
class Pass:
    """One pass over a loader, for training or evaluation."""

    phase: str
    length: int | None = None
    done: int = 0
    """How many of its batches are done."""
    batch: int = 0
    should_step: bool = False
    group_size: int = 1


@dataclass(slots=True)
class Position:
    """The loop's counters. The training thread writes them, and other threads read them."""

    step: int = 0
    finished_step: int = 0
    """The latest step whose end has been reached."""
    steps_begun: int = 0
    """How many steps this attempt has begun. A fast-forward changes `step`, but not this."""
    total_steps: int | None = None
    """The step at which the run is expected to end."""
    save_seconds: float = 0.0
    """How long this attempt has waited for saves."""
    epoch: int = 0
    epochs_asked: int | None = None
    in_epoch: bool = False
    in_step_loop: bool = False
    """Whether a training pass is open that has no loader, and no epoch of the script around it."""
    passes: tuple[Pass, ...] = ()
    """The open passes, innermost last. Replaced whole, because another thread reads it."""
    ended: Pass | None = None
    """The pass that ended last."""

    @property
    def phase(self) -> str:
        return self.passes[-1].phase if self.passes else "epoch" if self.in_epoch else "run"

    @property
    def current(self) -> Pass:
        """The innermost open pass, or else the one that ended last."""
        return self.passes[-1] if self.passes else self.ended or Pass("run")

    def event(self, kind: type[PassEvent], about: Pass) -> PassEvent:
        return kind(
            step=self.step,
            epoch=self.epoch,
            time=time.time(),
            phase=about.phase,
            batches=about.done,
            length=about.length,
            epochs=self.epochs_asked,
            in_step_loop=self.in_step_loop,
            total_steps=self.total_steps,
        )
