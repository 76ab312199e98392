"""Restoring from a run's folder or a checkpoint, with no `Run`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from traincore._checkpointing.assembly import for_loading, whole
from traincore._checkpointing.reader import CheckpointReader
from traincore._folder.run_file import RUN_FILE, read_run_file
from traincore._plugins.discovery import Catalog
from traincore._plugins.hookspecs import StoreHooks
from traincore._plugins.loader import add_installed
from traincore._plugins.manager import PluginManager
from traincore._state import entries
from traincore._state.devices import on_own_devices
from traincore._state.layout import Layout
from traincore._state.saved_tensors import releasing
from traincore._state.skipped import completed, without_skipped
from traincore._state.trees import copy_tree
from traincore._types.checkpoints import Checkpoint, Snapshot
from traincore._types.errors import ConfigError
from traincore._utils.messages import warn

_DEFAULT_STORE = "checkpoint"


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """A verified checkpoint."""

    path: Path
    """Where it was read from."""
    step: int
    """The step after which it was saved."""
    epoch: int
    """The epoch in which, or at whose end, it was saved."""
    metrics: Mapping[str, float]
    """The latest value of each metric at that time, by full name."""
    hparams: Mapping[str, Any]
    """The run's hparams at that time."""
    _snapshot: Snapshot = field(repr=False)
    _whole: Snapshot | None = field(default=None, repr=False)

    @cached_property
    def state(self) -> dict[str, Any]:
        """What each entry of the state held, on the CPU: a plain dict, or a `state_dict`.

        It lacks any tensors that the store skipped, and warns of that.
        """
        saved = dict((self._whole or whole(self._snapshot)).state)
        if self._snapshot.complete is not None:
            saved = without_skipped(saved)
            warn(
                f"{self.path} does not hold the frozen tensors that were skipped, so its state "
                "lacks their keys. To get the whole, restore it into the script's own objects."
            )
        with releasing(self._snapshot.release):
            state: dict[str, Any] = copy_tree(saved)
        return state

    def restore(self, state: Mapping[str, object]) -> None:
        """Restore some or all entries in place, on whatever devices they are."""
        live = Layout(entries.check_entries(state))
        _restore(for_loading(self._snapshot, live), live, self.path)


def load(
    path: str | os.PathLike[str],
    state: Mapping[str, object] | None = None,
    which: Literal["last", "best"] = "last",
    *,
    step: int | None = None,
    store: object = None,
) -> Loaded:
    """Read a checkpoint, and restore `state` from it if that is given. Changes nothing on disk.

    Args:
        path: A run's folder, or one checkpoint.
        state: The entries to restore in place. The checkpoint may hold more.
        which: For a run's folder: the newest whole checkpoint, or the best by the store's monitor.
        step: For a run's folder: the checkpoint that was saved at this step.
        store: The name or an instance of the store that wrote it, if `run.json` does not say.
    """
    if which not in ("last", "best"):
        raise ConfigError(f'which must be "last" or "best", but it is {which!r}.')
    if step is not None and which == "best":
        raise ConfigError('Give step= or which="best", not both.')
    path = Path(path).expanduser().absolute()
    if not path.exists():
        raise ConfigError(f"There is nothing at {path}. Name a run's folder or a checkpoint.")
    live, read = Layout(entries.check_entries(state or {})), {}

    def assemble(first: Snapshot, path: Path) -> Snapshot:
        """Read now, so that damage to any rank's files leads to an older checkpoint."""
        read[path] = whole(first) if state is None else for_loading(first, live)
        return first

    reader = CheckpointReader(store_for(path, store), live, assemble)
    if (path / RUN_FILE).exists():
        order = list if which == "last" else partial(_best_last, folder=path)
        found = reader.load_newest(path, order) if step is None else reader.load_step(path, step)
        if found is None:
            raise ConfigError(f"The run in {path} has no checkpoint.")
        path, snapshot = found.checkpoint.path, found.snapshot
    else:
        snapshot = reader.load(path)
        if step not in (None, snapshot.step):
            raise ConfigError(f"{path} is the checkpoint of step {snapshot.step}, not {step!r}.")
    if state is not None:
        _restore(read[path], live, path)
    return Loaded(
        path=path,
        step=snapshot.step,
        epoch=snapshot.epoch,
        metrics=snapshot.metrics,
        hparams=snapshot.hparams,
        _snapshot=snapshot,
        _whole=read[path] if state is None else None,
    )


def _restore(snapshot: Snapshot, live: Layout, source: Path) -> None:
    snapshot = on_own_devices(snapshot, live.state)
    kept = snapshot.internal["kept"]
    saved = completed(snapshot.state, live.state, snapshot.complete)
    with releasing(snapshot.release):
        entries.restore(live.state, saved, kept["devices"], source, kept)


def store_for(path: Path, store: object) -> StoreHooks:
    """The hooks of a store, by default the one that wrote the run or checkpoint at `path`."""
    catalog, manager = Catalog(), PluginManager()
    if store is None:
        runs = filter(None, map(read_run_file, (path, *path.parents[:2])))
        store = next((run.store for run in runs), None) or _DEFAULT_STORE
        if store not in (*catalog.names, _DEFAULT_STORE):
            raise ConfigError(
                f"{path} was saved by the store {store!r}, which is not installed under that name. "
                "Install it, or pass an instance of it as store=."
            )
    if isinstance(store, str):
        plugin = add_installed(manager, catalog.find(store), {}, {})
    else:
        plugin = manager.add(type(store).__name__, store)
    if not plugin.is_store:
        raise ConfigError(f"Plugin {plugin.name!r} stores no checkpoints. Name one that does.")
    return manager.store_hooks


def _best_last(checkpoints: Sequence[Checkpoint], folder: Path) -> list[Checkpoint]:
    if not (ranked := [checkpoint for checkpoint in checkpoints if checkpoint.rank]):
        raise ConfigError(
            f"No checkpoint in {folder} has a score, so none is best. "
            'Train with the checkpoint option monitor, or load which="last".'
        )
    return sorted(ranked, key=lambda checkpoint: checkpoint.rank or 0, reverse=True)
