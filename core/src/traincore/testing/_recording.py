"""Seeing what a run sends to its sinks."""

from collections.abc import Iterable, Sequence

from traincore._history.sink_info import SinkInfo
from traincore._plugins.hookspecs import hookimpl
from traincore._types.events import Event, Outcome
from traincore._types.records import Record


class RecordingSink:
    """Keeps all that it gets in one attempt, the whole history included. Read it after the run."""

    def __init__(self) -> None:
        self.info: SinkInfo | None = None
        """What `open_sink` was given."""
        self.records: list[Record] = []
        """Every record, in order."""
        self.events: list[Event] = []
        """Every event of this attempt, in order."""
        self.outcome: Outcome | None = None
        """What `close_sink` was given."""

    @hookimpl
    def open_sink(self, info: SinkInfo) -> int:
        self.info, self.records, self.events, self.outcome = info, [], [], None
        return 0

    @hookimpl
    def write_records(self, records: Sequence[Record]) -> None:
        self.records += records

    @hookimpl
    def handle_event(self, event: Event) -> None:
        self.events.append(event)

    @hookimpl
    def close_sink(self, outcome: Outcome) -> None:
        self.outcome = outcome


def curve(records: Iterable[Record], name: str) -> list[tuple[int, float]]:
    """Each step and value of the metric with this full name, such as `train/loss`, in order."""
    phase, _, bare_name = name.partition("/")
    if not bare_name:
        raise ValueError(f"{name!r} is not a full name. Add its phase, as in 'train/{name}'.")
    return [
        (record.step, record.scalars[bare_name])
        for record in records
        if record.phase == phase and bare_name in record.scalars
    ]
