"""All the sinks of a run, each with a worker of its own."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

from traincore._history.lineage import lineage
from traincore._history.sink_info import SinkInfo
from traincore._plugins.manager import PluginManager
from traincore._plugins.plugin import Plugin
from traincore._sinks.unkept_media import UnkeptMediaNotice
from traincore._sinks.worker import SinkWorker
from traincore._types.batches import RecordBatch
from traincore._types.errors import SinkError
from traincore._types.events import Event, Outcome
from traincore._types.records import Media
from traincore._utils.messages import describe, warn

SINKS_FOLDER = "sinks"

_opened_by: WeakValueDictionary[int, "SinkGroup"] = WeakValueDictionary()
"""The group that opened each sink, by the id of the sink, which that group keeps alive."""


class SinkGroup:
    """Hands each record and event to every sink's queue, and closes the sinks together."""

    def __init__(
        self, manager: PluginManager, info: SinkInfo, on_error: Callable[[], None]
    ) -> None:
        """Each sink's own folder is made inside `info.folder`."""
        spans = lineage(info.run_folder, info.attempt)
        self._workers = [
            SinkWorker(
                manager, sink, replace(info, folder=info.folder / sink.folder_name), spans, on_error
            )
            for sink in manager.named
            if sink.is_sink
        ]
        self._unkept_media = UnkeptMediaNotice(manager)
        self._late: list[str] = []
        self._open_in: Path | None = info.run_folder
        for sink in manager.named:
            if sink.is_sink and "open_sink" in sink.hooks:
                self._warn_if_open_elsewhere(sink)
        for worker in self._workers:
            worker.start()

    def put_records(self, records: RecordBatch, media: Mapping[int, Mapping[str, Media]]) -> None:
        for worker in self._workers:
            worker.queue.put_records(records, media)
        self._unkept_media.check(media.values())

    def put_event(self, event: Event) -> None:
        for worker in self._workers:
            if worker.takes_events:
                worker.queue.put_event(event)

    def wake(self) -> None:
        for worker in self._workers:
            worker.wake()

    def tick(self) -> None:
        for worker in self._workers:
            worker.tick()

    def begin_closing(self, outcome: Outcome, timeout: float) -> None:
        """Tell all sinks to close. They do so in parallel, within one deadline."""
        for worker in self._workers:
            worker.close(outcome, timeout)

    def wait(self) -> None:
        self._open_in = None
        self._late = [worker.name for worker in self._workers if not worker.join()]
        for worker in self._workers:
            if summary := worker.summary():
                warn(summary)

    def raise_errors(self) -> None:
        for worker in self._workers:
            if error := worker.first_error:
                raise SinkError(f"Sink {worker.name!r} failed: {describe(error)}") from error
        if self._late:
            raise SinkError(f"Sink {self._late[0]!r} did not close within close_timeout.")

    def _warn_if_open_elsewhere(self, sink: Plugin) -> None:
        """It is no error, because a sink may be written to serve several runs."""
        other = _opened_by.get(id(sink.instance))
        if other is None or other._open_in is None:
            _opened_by[id(sink.instance)] = self
        else:
            warn(
                f"sink {sink.name!r} is the same object as in the open run {other._open_in}, so it "
                "may mix up or lose their records. Give each run an instance of its own."
            )
