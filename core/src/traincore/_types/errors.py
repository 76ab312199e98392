"""The errors that traincore raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class TraincoreError(Exception):
    """The base of every error below. Its message names the cause and the fix."""


class ConfigError(TraincoreError, ValueError):
    """A mistake in how a run, a loop or a plugin was set up."""


class LogError(TraincoreError, TypeError, ValueError):
    """A name, value or weight that cannot be logged."""


class HistoryError(TraincoreError):
    """A run's journal or `run.json` cannot be read or written."""


class CheckpointError(TraincoreError):
    """A checkpoint cannot be saved or loaded."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is not as it was written. A resume goes on to the next older one."""


class StateError(CheckpointError, ConfigError):
    """State that cannot be stored, or that does not fit the checkpoint."""


class RankError(TraincoreError):
    """Another rank has failed or gone, or the ranks are not running the same loops."""


class SinkError(TraincoreError):
    """A sink failed in a run with `strict=True`."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, led by a space, that offers the nearest known name; empty if none is near."""
    nearest = get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
