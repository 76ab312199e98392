"""Restoring from a run's folder or a checkpoint, with no `Run`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from traincore._checkpointing.resume_point import CheckpointReader
from traincore._folder.run_file import RUN_FILE, read_run_file
from traincore._plugins.discovery import Catalog
from traincore._plugins.hooks import Hooks
from traincore._plugins.loader import build_plugin
from traincore._plugins.manager import check_plugin
from traincore._state import entries
from traincore._state.trees import copy_tree, meshes_in
from traincore._types.checkpoints import Checkpoint, Snapshot
from traincore._types.errors import ConfigError

_DEFAULT_STORE = "checkpoint"


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """A verified checkpoint."""

    path: Path
    step: int
    epoch: int
    metrics: Mapping[str, float]
    hparams: Mapping[str, Any]
    _snapshot: Snapshot = field(repr=False)

    @cached_property
    def state(self) -> dict[str, Any]:
        """What each entry of the state held, on the CPU: a plain dict, or a `state_dict`."""
        state: dict[str, Any] = copy_tree(dict(self._snapshot.state))
        return state

    def restore(self, state: Mapping[str, object]) -> None:
        """Restore some or all entries in place, on whatever devices they are."""
        devices = self._snapshot.internal["kept"]["devices"]
        entries.restore(entries.check_entries(state), self._snapshot.state, devices, self.path)


def load(
    path: str | os.PathLike[str],
    state: Mapping[str, object] | None = None,
    which: Literal["last", "best"] = "last",
    *,
    store: object = None,
) -> Loaded:
    """Read a checkpoint, and restore `state` from it if that is given. Changes nothing on disk.

    Args:
        path: A run's folder, or one checkpoint.
        state: The entries to restore in place. The checkpoint may hold more.
        which: For a run's folder: the newest whole checkpoint, or the best by the store's monitor.
        store: The name or an instance of the store that wrote it, if `run.json` does not say.
    """
    if which not in ("last", "best"):
        raise ConfigError(f'which must be "last" or "best", but it is {which!r}.')
    path = Path(path).expanduser().absolute()
    if not path.exists():
        raise ConfigError(f"There is nothing at {path}. Name a run's folder or a checkpoint.")
    reader = CheckpointReader(
        _store_for(path, store), meshes=meshes_in(entries.check_entries(state or {}))
    )
    if (path / RUN_FILE).exists():
        checkpoints = reader.list(path)
        if not checkpoints:
            raise ConfigError(f"The run in {path} has no checkpoint.")
        found = reader.last_whole(checkpoints if which == "last" else _best_last(checkpoints, path))
        path, snapshot = found.checkpoint.path, found.snapshot
    else:
        snapshot = reader.load(path)
    loaded = Loaded(
        path=path,
        step=snapshot.step,
        epoch=snapshot.epoch,
        metrics=snapshot.metrics,
        hparams=snapshot.hparams,
        _snapshot=snapshot,
    )
    if state is not None:
        loaded.restore(state)
    return loaded


def _store_for(path: Path, store: object) -> Hooks:
    catalog = Catalog()
    if store is None:
        runs = filter(None, map(read_run_file, (path, *path.parents[:2])))
        store = next((run.store for run in runs), None) or _DEFAULT_STORE
        if store not in (*catalog.names, _DEFAULT_STORE):
            raise ConfigError(
                f"{path} was saved by the store {store!r}, which is not installed under that name. "
                "Install it, or pass an instance of it as store=."
            )
    if isinstance(store, str):
        plugin = build_plugin(catalog.find(store), {}, {})
    else:
        plugin = check_plugin(type(store).__name__, store)
    if not plugin.is_in("store"):
        raise ConfigError(f"Plugin {plugin.name!r} stores no checkpoints. Name one that does.")
    return Hooks([plugin])


def _best_last(checkpoints: Sequence[Checkpoint], folder: Path) -> list[Checkpoint]:
    if not (ranked := [checkpoint for checkpoint in checkpoints if checkpoint.rank]):
        raise ConfigError(
            f"No checkpoint in {folder} has a score, so none is best. "
            'Train with the checkpoint option monitor, or load which="last".'
        )
    return sorted(ranked, key=lambda checkpoint: checkpoint.rank or 0, reverse=True)
