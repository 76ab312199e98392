"""Logging, checkpoints and notifications for any PyTorch training loop.

The names in `__all__` are the public interface. Each is imported on first use, so that sinks and
the command line start quickly, and without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from traincore._version import __version__ as __version__

if TYPE_CHECKING:
    from traincore._checkpointing.load import Loaded, load
    from traincore._compat.subclasses import TensorParts
    from traincore._folder.hparams import flatten_hparams
    from traincore._folder.run_file import RunInfo, lock_run, read_run
    from traincore._history.columns import HistoryChunk, Series, iter_chunks
    from traincore._history.dataframe import dataframe
    from traincore._history.reader import history, iter_history
    from traincore._history.search import find_runs
    from traincore._history.sink_info import SinkInfo
    from traincore._media import Audio, Histogram, Image, Table, Text
    from traincore._plugins.hookspecs import hookimpl, hookspec
    from traincore._plugins.options import option
    from traincore._recipes import Latency, evaluate, fit, measure_latency, predict, seed
    from traincore._run.run import Run
    from traincore._sinks.dashboard import Dashboard
    from traincore._state.objects.state import attributes
    from traincore._status.attempts import AttemptInfo, attempts
    from traincore._status.status import RunStatus, status
    from traincore._steering.fork import fork
    from traincore._steering.live import save, stop
    from traincore._steering.report import report
    from traincore._steering.rewind import Rewound, rewind
    from traincore._types.batches import Columns, RecordBatch, by_column
    from traincore._types.checkpoints import Checkpoint, SavedShards, Snapshot
    from traincore._types.errors import (
        CheckpointError,
        ConfigError,
        DamagedCheckpointError,
        HistoryError,
        LogError,
        RankError,
        SinkError,
        StateError,
        TraincoreError,
    )
    from traincore._types.events import (
        Alert,
        CheckpointSaved,
        Event,
        Outcome,
        PassEnded,
        PassStarted,
        Progress,
        ResumeChecked,
    )
    from traincore._types.names import check_monitor, is_evaluation, join_name, split_name
    from traincore._types.records import Media, Record
    from traincore._utils.backoff import Backoff
    from traincore._utils.client_process import (
        ClientEndedError,
        ClientError,
        ClientProcess,
        ClientTimeoutError,
    )
    from traincore._utils.files import replace_atomically, sync_folder, write_atomically
    from traincore._utils.messages import redact, warn
    from traincore._utils.spreadsheets import escape_cell
    from traincore._values.best import BestValue, best_first
    from traincore._values.moving_average import MovingAverage

__all__ = [
    "Alert",
    "AttemptInfo",
    "Audio",
    "Backoff",
    "BestValue",
    "Checkpoint",
    "CheckpointError",
    "CheckpointSaved",
    "ClientEndedError",
    "ClientError",
    "ClientProcess",
    "ClientTimeoutError",
    "Columns",
    "ConfigError",
    "DamagedCheckpointError",
    "Dashboard",
    "Event",
    "Histogram",
    "HistoryChunk",
    "HistoryError",
    "Image",
    "Latency",
    "Loaded",
    "LogError",
    "Media",
    "MovingAverage",
    "Outcome",
    "PassEnded",
    "PassStarted",
    "Progress",
    "RankError",
    "Record",
    "RecordBatch",
    "ResumeChecked",
    "Rewound",
    "Run",
    "RunInfo",
    "RunStatus",
    "SavedShards",
    "Series",
    "SinkError",
    "SinkInfo",
    "Snapshot",
    "StateError",
    "Table",
    "TensorParts",
    "Text",
    "TraincoreError",
    "attempts",
    "attributes",
    "best_first",
    "by_column",
    "check_monitor",
    "dataframe",
    "escape_cell",
    "evaluate",
    "find_runs",
    "fit",
    "flatten_hparams",
    "fork",
    "history",
    "hookimpl",
    "hookspec",
    "is_evaluation",
    "iter_chunks",
    "iter_history",
    "join_name",
    "load",
    "lock_run",
    "measure_latency",
    "option",
    "predict",
    "read_run",
    "redact",
    "replace_atomically",
    "report",
    "rewind",
    "save",
    "seed",
    "split_name",
    "status",
    "stop",
    "sync_folder",
    "warn",
    "write_atomically",
]

_NAMES_BY_MODULE = {
    "_types.batches": "Columns RecordBatch by_column",
    "_types.checkpoints": "Checkpoint SavedShards Snapshot",
    "_types.errors": "CheckpointError ConfigError DamagedCheckpointError HistoryError LogError "
    "RankError SinkError StateError TraincoreError",
    "_types.events": "Alert CheckpointSaved Event Outcome PassEnded PassStarted Progress "
    "ResumeChecked",
    "_types.names": "check_monitor is_evaluation join_name split_name",
    "_utils.backoff": "Backoff",
    "_utils.client_process": "ClientEndedError ClientError ClientProcess ClientTimeoutError",
    "_utils.spreadsheets": "escape_cell",
    "_values.best": "BestValue best_first",
    "_values.moving_average": "MovingAverage",
    "_utils.files": "replace_atomically sync_folder write_atomically",
    "_folder.run_file": "RunInfo lock_run read_run",
    "_history.columns": "HistoryChunk Series iter_chunks",
    "_history.dataframe": "dataframe",
    "_history.search": "find_runs",
    "_history.reader": "history iter_history",
    "_folder.hparams": "flatten_hparams",
    "_compat.subclasses": "TensorParts",
    "_checkpointing.load": "Loaded load",
    "_status.attempts": "AttemptInfo attempts",
    "_status.status": "RunStatus status",
    "_steering.fork": "fork",
    "_steering.live": "save stop",
    "_steering.report": "report",
    "_steering.rewind": "Rewound rewind",
    "_media": "Audio Histogram Image Table Text",
    "_utils.messages": "redact warn",
    "_plugins.hookspecs": "hookimpl hookspec",
    "_plugins.options": "option",
    "_recipes": "Latency evaluate fit measure_latency predict seed",
    "_types.records": "Media Record",
    "_run.run": "Run",
    "_state.objects.state": "attributes",
    "_sinks.dashboard": "Dashboard",
    "_history.sink_info": "SinkInfo",
}

if not TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                value = globals()[name] = getattr(import_module(f"traincore.{module}"), name)
                return value
        raise AttributeError(f"module 'traincore' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
