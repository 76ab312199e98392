"""What a run logs, in the form that the history and the sinks see."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class Media(ABC):
    """The base of the logged values that are not numbers. A sink skips kinds it does not know."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that this value holds while it waits in a sink's queue."""


NO_MEDIA: Mapping[str, Media] = MappingProxyType({})


class Record(NamedTuple):
    """One immutable entry of a run's history. Read it by field name: fields may be added."""

    number: int
    """Its place in the history, from 1."""
    step: int
    """`run.step` when it was made."""
    epoch: int
    """`run.epoch` when it was made."""
    time: float
    """Seconds since the Unix epoch."""
    phase: str
    """`train`, `epoch`, `run`, or the name of an evaluation."""
    values: Mapping[str, Any]
    """Numbers (`int` or `float`) and media, by bare name."""
    media: Mapping[str, Media] = NO_MEDIA
    """The media among `values`. The journal keeps none."""

    @property
    def scalars(self) -> Mapping[str, float]:
        """The numbers among `values`."""
        if not self.media:
            return self.values
        return {name: value for name, value in self.values.items() if name not in self.media}


def with_media(record: Record, media: Mapping[str, Media]) -> Record:
    values = MappingProxyType({**record.values, **media})
    return record._replace(values=values, media=MappingProxyType(media))
