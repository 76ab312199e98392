"""One plugin, checked against the hook specifications."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import pluggy

from traincore._plugins.hookspecs import FAMILIES, FAMILY_OF_HOOK, PROJECT
from traincore._types.errors import ConfigError, suggest

_ESSENTIAL_STORE_HOOKS = ("save_checkpoint", "list_checkpoints", "load_checkpoint")


@dataclass(frozen=True)
class Plugin:
    name: str
    instance: Any
    hooks: tuple[str, ...]

    def is_in(self, family: str) -> bool:
        return any(FAMILY_OF_HOOK[hook] == family for hook in self.hooks)

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^\w-]", "_", self.name)[:100]


class Manager(pluggy.PluginManager):
    def __init__(self) -> None:
        super().__init__(PROJECT)
        for family in FAMILIES.values():
            self.add_hookspecs(family)

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # `validate` is called directly, but authors naturally mark it like the rest.
        if name == "validate" or name.startswith("__"):
            return None
        return super().parse_hookimpl_opts(plugin, name)


def check_plugin(name: str, instance: object, origin: str | None = None) -> Plugin:
    """Raise `ConfigError` unless the object's hooks are all real, and go together."""
    who = f"Plugin {name!r}" + (f", from {origin}," if origin else "")
    hooks = hooks_in(instance, who)
    for hook in FAMILY_OF_HOOK:
        if hook not in hooks and inspect.isroutine(inspect.getattr_static(instance, hook, None)):
            raise ConfigError(f"{who} has an unmarked {hook}. Add @traincore.hookimpl above it.")
    if not hooks:
        raise ConfigError(f"{who} has no hooks. Mark each with @traincore.hookimpl.")
    plugin = Plugin(name, instance, hooks)
    if plugin.is_in("sink") and (others := [h for h in hooks if FAMILY_OF_HOOK[h] != "sink"]):
        raise ConfigError(
            f"{who} has sink hooks and also {others[0]}. A sink runs on a thread of its own and "
            "never sees the live run, so split it into two plugins."
        )
    if plugin.is_in("store") and (lacks := [h for h in _ESSENTIAL_STORE_HOOKS if h not in hooks]):
        raise ConfigError(f"{who} has store hooks, so it also needs {' and '.join(lacks)}.")
    return plugin


def hooks_in(instance: object, who: str) -> tuple[str, ...]:
    """The hooks that an object implements, in the order of the specifications."""
    manager = Manager()
    try:
        manager.register(instance, "plugin")
    except pluggy.PluginValidationError as error:
        problem = " ".join(str(error).removeprefix("Plugin 'plugin' ").split())
        raise ConfigError(
            f"{who} does not fit a hook's specification: {problem}. "
            "Correct it, or upgrade traincore if the plugin was written for a newer one."
        ) from None
    callers = {caller.name: caller for caller in manager.get_hookcallers(instance) or ()}
    for hook, caller in callers.items():
        if hook not in FAMILY_OF_HOOK and not caller.get_hookimpls()[0].optionalhook:
            fix = suggest(hook, FAMILY_OF_HOOK) or f" The hooks are: {', '.join(FAMILY_OF_HOOK)}."
            raise ConfigError(f"{who} implements {hook}, which is not a hook.{fix}")
    return tuple(hook for hook in FAMILY_OF_HOOK if hook in callers)
