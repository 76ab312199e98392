"""The checkpoint that a rewind or a fork goes on from, and the history that belongs to it."""

from pathlib import Path
from typing import NamedTuple

from traincore._checkpointing.load import store_for
from traincore._checkpointing.reader import CheckpointReader
from traincore._checkpointing.resume_point import ResumePoint
from traincore._folder.run_file import RunInfo
from traincore._history.lineage import Span
from traincore._plugins.hookspecs import StoreHooks
from traincore._run.evaluations import EarlierEvaluations
from traincore._state.layout import Layout
from traincore._types.errors import ConfigError


class SavedStep(NamedTuple):
    """A verified checkpoint of a run."""

    point: ResumePoint
    kept: list[Span]
    """The records that a resume from it keeps."""


def store_with(hook: str, folder: Path, store: object) -> StoreHooks:
    """The run's store. Raises `ConfigError` unless it has this optional hook."""
    hooks = store_for(folder, store)
    if not getattr(hooks, hook).get_hookimpls():
        raise ConfigError(
            f"The store of {folder} has no {hook}, which this needs. Instead, start a run in "
            "another folder with resume= the checkpoint's path."
        )
    return hooks


def find_saved_step(folder: Path, run: RunInfo, store: StoreHooks, step: int) -> SavedStep:
    # Nothing is put together, because a sharded state may not fit in this machine's memory.
    found = CheckpointReader(store, Layout({}), lambda first, _: first).load_step(folder, step)
    point = ResumePoint(found.checkpoint, found.snapshot, is_own=True)
    return SavedStep(point, EarlierEvaluations(folder, point, run.attempts).inherits)
