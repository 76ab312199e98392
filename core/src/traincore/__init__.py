"""Logging, checkpoints and notifications for any PyTorch training loop.

The names in `__all__` are the public interface. Those that need torch or NumPy load on first
use, so that sinks and the command line start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from traincore._checkpoints import Checkpoint, Snapshot
from traincore._errors import (
    CheckpointError,
    ConfigError,
    DamagedCheckpointError,
    HistoryError,
    LogError,
    SinkError,
    StateError,
    TraincoreError,
)
from traincore._events import (
    Alert,
    CheckpointSaved,
    Event,
    Outcome,
    PassEnded,
    PassStarted,
    Progress,
)
from traincore._files import sync_folder, write_atomically
from traincore._folder import RunInfo, lock_run, read_run
from traincore._history.reader import history, iter_history
from traincore._hparams import flatten_hparams
from traincore._messages import redact, warn
from traincore._plugins.hookspecs import hookimpl
from traincore._plugins.options import option
from traincore._records import Media, Record
from traincore._sinks.dashboard import Dashboard
from traincore._sinks.info import SinkInfo

if TYPE_CHECKING:
    from traincore._media import Audio, Histogram, Image, Table, Text
    from traincore._run import Run

__version__ = "0.1.0"

__all__ = [
    "Alert",
    "Audio",
    "Checkpoint",
    "CheckpointError",
    "CheckpointSaved",
    "ConfigError",
    "DamagedCheckpointError",
    "Dashboard",
    "Event",
    "Histogram",
    "HistoryError",
    "Image",
    "LogError",
    "Media",
    "Outcome",
    "PassEnded",
    "PassStarted",
    "Progress",
    "Record",
    "Run",
    "RunInfo",
    "SinkError",
    "SinkInfo",
    "Snapshot",
    "StateError",
    "Table",
    "Text",
    "TraincoreError",
    "flatten_hparams",
    "history",
    "hookimpl",
    "iter_history",
    "lock_run",
    "option",
    "read_run",
    "redact",
    "sync_folder",
    "warn",
    "write_atomically",
]

_LOADED_ON_USE = {
    "Audio": "_media",
    "Histogram": "_media",
    "Image": "_media",
    "Run": "_run",
    "Table": "_media",
    "Text": "_media",
}

if not TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'traincore' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"traincore.{_LOADED_ON_USE[name]}"), name)
        return value


def __dir__() -> list[str]:
    return list(__all__)
