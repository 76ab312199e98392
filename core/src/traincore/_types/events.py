"""What sinks are told besides records. A sink ignores the kinds that it does not know."""

from dataclasses import dataclass
from typing import Self

from traincore._types.checkpoints import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base of all events: where the run stood, and when."""

    step: int
    epoch: int
    time: float


@dataclass(frozen=True, kw_only=True)
class _PassEvent(Event):
    phase: str
    """`train`, or the name of an evaluation."""
    batches: int
    """How many of the pass's batches are done. A resumed pass starts above 0."""
    length: int | None
    """How many it has in all, if that is known."""
    epochs: int | None = None
    """What was asked of `run.epochs`, if the pass is inside it."""


@dataclass(frozen=True, kw_only=True)
class PassStarted(_PassEvent):
    """A pass began. An evaluation may begin and end inside a training pass."""


@dataclass(frozen=True, kw_only=True)
class Progress(_PassEvent):
    """The innermost pass moved on. Sent about once a second; a busy sink gets only the latest."""


@dataclass(frozen=True, kw_only=True)
class PassEnded(_PassEvent):
    """A pass ended or was left. An evaluation's record comes just after this."""


@dataclass(frozen=True, kw_only=True)
class Alert(Event):
    """Someone called `run.alert`."""

    text: str


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    """A checkpoint was committed. Rotation may have deleted it by the time a slow sink hears."""

    checkpoint: Checkpoint


class Outcome(str):
    """How an attempt ended: equal to `completed`, `stopped`, `interrupted` or `failed`.

    Its text attributes have their secrets hidden.
    """

    step: int
    epoch: int
    reason: str | None
    """The reason for a stop, the name of a signal, or an exception's type and message."""
    traceback: str | None
    checkpoint: Checkpoint | None
    """The newest committed checkpoint, which the next attempt will resume from."""
    best: Checkpoint | None
    """The checkpoint that the store ranks first, from any attempt. Only rank 0 is told."""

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
    ) -> Self:
        outcome = super().__new__(cls, status)
        outcome.step, outcome.epoch, outcome.reason = step, epoch, reason
        outcome.traceback, outcome.checkpoint, outcome.best = traceback, checkpoint, best
        return outcome
