"""Making the `Run` for a trainer: its state, its hparams and its plugins."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer

from traincore import ConfigError, Run
from traincore_lightning._compat import datamodule_of


class DeferredState:
    """The entry `lightning` of the run's state. `Fit` decides when what it loads is applied."""

    def __init__(self, capture: Callable[[], dict[str, Any]]) -> None:
        self.loaded: dict[str, Any] = {}
        self.is_live = False
        """Whether training has begun. Before that, callbacks may have no state to give."""
        self._capture = capture

    def state_dict(self) -> dict[str, Any]:
        if self.is_live:
            self.loaded = {}
            return self._capture()
        return self.loaded

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state


def entries_of(trainer: Trainer) -> dict[str, object]:
    """The model, and the optimizers and schedulers that exist so far."""
    entries: dict[str, object] = {"model": trainer.model}
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    for kind, things in (("optimizer", trainer.optimizers), ("scheduler", schedulers)):
        entries |= {f"{kind}_{n}" if n else kind: thing for n, thing in enumerate(things)}
    return entries


def make_run(trainer: Trainer, given: Mapping[str, Any], lightning_state: DeferredState) -> Run:
    arguments = dict(given)
    state, extra = entries_of(trainer) | {"lightning": lightning_state}, given.get("state") or {}
    if taken := sorted(state.keys() & extra.keys()):
        raise ConfigError(f"The trainer saves {taken[0]!r} itself. Give your state another name.")
    arguments["state"] = state | dict(extra)
    if "hparams" not in arguments:
        datamodule = datamodule_of(trainer)
        of_data = datamodule.hparams if datamodule is not None else {}
        hparams = {**of_data, **trainer.lightning_module.hparams}
        arguments["hparams"] = {k: v for k, v in hparams.items() if not str(k).startswith("_")}
    if trainer.progress_bar_callback is not None and arguments.get("plugins") is None:
        extra_plugins = arguments.get("extra_plugins") or []  # two bars would overwrite each other
        arguments["extra_plugins"] = _without_console(extra_plugins)
    return Run(**arguments)


def _without_console(plugins: Any) -> Any:
    """Turn the console off, unless the script has named it."""
    if isinstance(plugins, Mapping):
        return {"console": False, **plugins}
    if not isinstance(plugins, list | tuple):
        return plugins
    names = [name for it in plugins for name in (it if isinstance(it, Mapping) else [it])]
    return plugins if "console" in names else [{"console": False}, *plugins]
