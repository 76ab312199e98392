"""One named plugin, and the rules that its hooks must follow."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pluggy import HookImpl

from traincore._plugins.hookspecs import FAMILY_OF_HOOK
from traincore._types.errors import ConfigError

_ESSENTIAL_STORE_HOOKS = ("save_checkpoint", "list_checkpoints", "load_checkpoint")
_LATER_HOOKS = ("set_aside_checkpoints", "rewind_checkpoints", "fork_checkpoint", "publish_folder")


@dataclass(frozen=True)
class Plugin:
    """A plugin that was turned on by name or as an instance."""

    name: str
    instance: Any
    hooks: Mapping[str, HookImpl]
    """Its implementations, by the hook's name."""
    origin: str | None = None
    """The distribution that it comes from."""

    @cached_property
    def is_sink(self) -> bool:
        return any(FAMILY_OF_HOOK.get(hook) == "sink" for hook in self._unwrapped())

    @cached_property
    def is_store(self) -> bool:
        """A plugin that only wraps the store's hooks, or runs before or after them, is not."""
        own = [each for hook, each in self._unwrapped().items() if hook in _ESSENTIAL_STORE_HOOKS]
        has_all = len(own) == len(_ESSENTIAL_STORE_HOOKS)
        return has_all or any(not each.tryfirst and not each.trylast for each in own)

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^\w-]", "_", self.name)[:100]

    def check(self) -> None:
        """Raise `ConfigError` unless its hooks are marked, and go together."""
        who = subject(self.name, self.origin)
        for hook, family in FAMILY_OF_HOOK.items():
            # Released plugins may have methods with the names of hooks that were added later.
            is_reserved = family != "setup" and hook not in _LATER_HOOKS
            method = inspect.getattr_static(self.instance, hook, None)
            if is_reserved and hook not in self.hooks and inspect.isroutine(method):
                raise ConfigError(
                    f"{who} has an unmarked {hook}. Add @traincore.hookimpl above it."
                )
        if not self.hooks:
            raise ConfigError(f"{who} has no hooks. Mark each with @traincore.hookimpl.")
        live = [hook for hook in self.hooks if FAMILY_OF_HOOK.get(hook) in ("control", "store")]
        if self.is_sink and live:
            raise ConfigError(
                f"{who} has sink hooks and also {live[0]}. A sink runs on a thread of its own and "
                "never sees the live run, so split it into two plugins."
            )
        lacking = [hook for hook in _ESSENTIAL_STORE_HOOKS if hook not in self.hooks]
        if self.is_store and lacking:
            raise ConfigError(f"{who} has store hooks, so it also needs {' and '.join(lacking)}.")

    def _unwrapped(self) -> dict[str, HookImpl]:
        return {hook: each for hook, each in self.hooks.items() if not is_wrapper(each)}


def is_wrapper(implementation: HookImpl) -> bool:
    return implementation.wrapper or implementation.hookwrapper


def subject(name: str, origin: str | None) -> str:
    """The words that name a plugin at the start of an error."""
    return f"Plugin {name!r}" + (f", from {origin}," if origin else "")
