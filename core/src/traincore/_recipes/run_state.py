"""Adds `fit`'s objects to the run's state, and restores the best checkpoint for `load_best`."""

import math
from collections.abc import Mapping
from itertools import count
from typing import Any, cast

from torch import nn

from traincore._checkpointing.load import load
from traincore._plugins.manager import PluginManager
from traincore._recipes.models import is_sharded
from traincore._run.run import Run
from traincore._types.errors import ConfigError
from traincore._types.names import split_name
from traincore._utils.messages import warn


def _entry_of(run: Run, thing: object) -> str | None:
    """The name of the state's entry that is this object, or that wraps or contains it."""
    for name, entry in run.state.items():
        parts = entry.modules() if isinstance(entry, nn.Module) else [entry]
        if any(part is thing for part in parts):
            return name
    return None


def add_to_state(run: Run, name: str, thing: object) -> str:
    """Add the object to the run's state unless it is there already, and return its entry's name."""
    if (entry := _entry_of(run, thing)) is None:
        if isinstance(thing, nn.Module) and is_sharded(thing):
            raise ConfigError(
                "A sharded model must be in the run's state from the start, so that each rank can "
                'read its own shards on a resume. Pass state={"model": model} to Run.'
            )
        names = (name if n == 1 else f"{name}_{n}" for n in count(1))
        entry = next(each for each in names if each not in run.state)
        run.add_state(entry, thing)
    return entry


def store_with_best(run: Run) -> Any:
    """The run's store. Raises `ConfigError` if there is none, or if it ranks no checkpoints."""
    plugin = cast(PluginManager, run.plugin_manager).store
    store = plugin.instance if plugin else None
    # A store that has no `monitor` option may rank its checkpoints in another way.
    if store is None or (hasattr(store, "monitor") and store.monitor is None):
        raise ConfigError(
            "load_best needs checkpoints that are ranked by a metric. "
            'Give the run extra_plugins={"checkpoint": {"monitor": "val/loss"}}.'
        )
    return store


def beats_best_checkpoint(run: Run) -> bool:
    """Whether the evaluation after the last checkpoint scored best. If so, the user is told."""
    plugin = cast(PluginManager, run.plugin_manager).store
    store = plugin.instance if plugin else None
    monitor = getattr(store, "monitor", None) or ""
    score = run.metrics.get(monitor, math.nan)
    if split_name(monitor)[0] != "val" or math.isnan(score):
        return False
    best = next((each for each in run.checkpoints() if each.rank == 1), None)
    if best is None:  # the store says that no checkpoint has a score
        return True
    sign = -1 if getattr(store, "mode", "min") == "max" else 1
    if not sign * score < sign * best.metrics.get(monitor, math.nan):
        return False
    if not run.rank:
        warn(
            f"the final weights have a better {monitor} than the best checkpoint, of step "
            f'{best.step}, so load "last" rather than "best". To have them ranked, let '
            f"evaluate_every divide the run's {run.step} steps."
        )
    return True


def restore_best(run: Run, entries: Mapping[str, object]) -> None:
    """Load the best checkpoint into these entries. No save follows, so none is overwritten."""
    run.checkpoints()  # waits for the last commit, which may be the best
    load(run.folder, entries, "best", store=store_with_best(run))
