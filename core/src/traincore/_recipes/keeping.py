"""What `fit` adds to a run's state, and what it takes back from the best checkpoint."""

from collections.abc import Mapping
from itertools import count
from typing import Any

from torch import nn

from traincore._checkpointing.load import load
from traincore._recipes.models import is_sharded
from traincore._run.run import Run
from traincore._types.errors import ConfigError


def _entry_of(run: Run, thing: object) -> str | None:
    """The name of the entry of the run's state that is the thing, or wraps or contains it."""
    for name, entry in run.state.items():
        parts = entry.modules() if isinstance(entry, nn.Module) else [entry]
        if any(part is thing for part in parts):
            return name
    return None


def keep(run: Run, name: str, thing: object) -> str:
    """Have the run save and restore the thing, unless it does so already. Returns its entry."""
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


def ranking_store(run: Run) -> Any:
    """The run's store, unless it is plain that it will have no best checkpoint."""
    store = next((each for each in run.plugins.values() if hasattr(each, "save_checkpoint")), None)
    # A store with no such option may rank in a way of its own.
    if store is None or (hasattr(store, "monitor") and store.monitor is None):
        raise ConfigError(
            "load_best needs checkpoints that are ranked by a metric. "
            'Give the run plugins={"checkpoint": {"monitor": "val/loss"}}.'
        )
    return store


def restore_best(run: Run, entries: Mapping[str, object]) -> None:
    """No boundary follows, so the last checkpoint stays what it is."""
    run.checkpoints()  # waits for the last commit, which may be the best
    load(run.folder, entries, "best", store=ranking_store(run))
