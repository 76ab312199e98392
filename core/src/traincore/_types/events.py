"""What sinks are told besides records. A sink ignores the kinds that it does not know."""

from dataclasses import dataclass
from typing import Self

from traincore._types.checkpoints import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base of all events: where the run stood, and when."""

    step: int
    """`run.step` at the time."""
    epoch: int
    """`run.epoch` at the time."""
    time: float
    """Seconds since the Unix epoch."""


@dataclass(frozen=True, kw_only=True)
class _PassEvent(Event):
    """The fields that the events about a pass share."""

    phase: str
    """`train`, or the name of an evaluation."""
    batches: int
    """How many of the pass's batches are done. A resumed pass starts above 0."""
    length: int | None
    """How many it has in all, if that is known."""
    epochs: int | None = None
    """What was asked of `run.epochs`, if the pass is inside it."""
    in_step_loop: bool = False
    """Whether it is, or stands inside, a loop that counts steps and has no epochs."""
    total_steps: int | None = None
    """The step at which the whole run is expected to end, `max_steps` included, if known."""


@dataclass(frozen=True, kw_only=True)
class PassStarted(_PassEvent):
    """A pass began. An evaluation may begin and end inside a training pass."""


@dataclass(frozen=True, kw_only=True)
class Progress(_PassEvent):
    """The innermost pass moved on. Sent about once a second; a busy sink gets only the latest."""

    steps_per_second: float | None = None
    """This attempt's mean speed, evaluations and saves included, once it is known."""


@dataclass(frozen=True, kw_only=True)
class PassEnded(_PassEvent):
    """A pass ended or was left. An evaluation's record comes just after this."""


@dataclass(frozen=True, kw_only=True)
class Alert(Event):
    """Someone called `run.alert`."""

    text: str
    """The message, with secrets hidden."""


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    """A checkpoint was committed. Rotation may have deleted it by the time a slow sink hears."""

    checkpoint: Checkpoint
    """The checkpoint, as its store describes it."""


@dataclass(frozen=True, kw_only=True)
class ResumeChecked(Event):
    """The check of this attempt's resume has its result. Sent once in each attempt that resumes."""

    result: str
    """`verified`, `differs`, or `unchecked` if no step was run twice."""
    steps: tuple[int, ...] = ()
    """The steps that were compared with those from before the restart."""
    has_rounding: bool = False
    """The weights differed by rounding alone, on a device whose kernels are not deterministic."""


class Outcome(str):
    """How an attempt ended: equal to `completed`, `stopped`, `interrupted` or `failed`.

    Its text attributes have their secrets hidden.
    """

    step: int
    """The step at which the attempt ended."""
    epoch: int
    """The epoch in which it ended."""
    reason: str | None
    """The reason for a stop, the name of a signal, or an exception's type and message."""
    traceback: str | None
    """The traceback of a failure."""
    checkpoint: Checkpoint | None
    """The newest committed checkpoint, which the next attempt will resume from."""
    best: Checkpoint | None
    """The checkpoint that the store ranks first, from any attempt. Only rank 0 is told."""
    resume_check: str | None
    """`verified`, `differs` or `unchecked`, or None if it did not resume. Only rank 0 is told."""

    def __new__(
        cls,
        status: str,
        *,
        step: int = 0,
        epoch: int = 0,
        reason: str | None = None,
        traceback: str | None = None,
        checkpoint: Checkpoint | None = None,
        best: Checkpoint | None = None,
        resume_check: str | None = None,
    ) -> Self:
        outcome = super().__new__(cls, status)
        outcome.step, outcome.epoch, outcome.reason = step, epoch, reason
        outcome.traceback, outcome.checkpoint, outcome.best = traceback, checkpoint, best
        outcome.resume_check = resume_check
        return outcome
