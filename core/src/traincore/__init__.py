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
    RankError,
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
    from traincore._load import Loaded, load
    from traincore._media import Audio, Histogram, Image, Table, Text
    from traincore._recipes import Latency, evaluate, fit, measure_latency, predict, seed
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
    "Latency",
    "Loaded",
    "LogError",
    "Media",
    "Outcome",
    "PassEnded",
    "PassStarted",
    "Progress",
    "RankError",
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
    "evaluate",
    "fit",
    "flatten_hparams",
    "history",
    "hookimpl",
    "iter_history",
    "load",
    "lock_run",
    "measure_latency",
    "option",
    "predict",
    "read_run",
    "redact",
    "seed",
    "sync_folder",
    "warn",
    "write_atomically",
]

_LOADED_ON_USE = {
    **dict.fromkeys(("Audio", "Histogram", "Image", "Table", "Text"), "_media"),
    **dict.fromkeys(
        ("Latency", "evaluate", "fit", "measure_latency", "predict", "seed"), "_recipes"
    ),
    **dict.fromkeys(("Loaded", "load"), "_load"),
    "Run": "_run",
}

if not TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'traincore' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"traincore.{_LOADED_ON_USE[name]}"), name)
        return value


def __dir__() -> list[str]:
    return list(__all__)
