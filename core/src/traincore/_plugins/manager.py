"""The one pluggy manager of a run, which is public as `run.plugin_manager`."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import pluggy
from pluggy import HookCaller, HookImpl

from traincore._compat.hook_calls import call_implementations, sort_implementations
from traincore._plugins.hookspecs import (
    FAMILIES,
    FAMILY_OF_HOOK,
    PROJECT,
    SinkHooks,
    StoreHooks,
    hooks_of,
)
from traincore._plugins.plugin import Plugin, is_wrapper, subject
from traincore._types.batches import is_by_column
from traincore._types.errors import ConfigError, TraincoreError, suggest
from traincore._utils.messages import describe


class PluginManager(pluggy.PluginManager):
    """Unlike pluggy's own, it calls plugins in the order in which they were registered."""

    def __init__(self) -> None:
        super().__init__(PROJECT)
        self.on_change: Callable[[], None] = lambda: None
        """Called when a plugin or a call monitor comes or goes."""
        self.monitors = 0
        self._named: dict[str, Plugin] = {}
        self._specifications: list[object] = []
        for family in FAMILIES.values():
            self.add_hookspecs(family)
        self.hook.add_hookspecs.call_historic(kwargs={"plugin_manager": self})

    # The plugins that were named

    @property
    def named(self) -> list[Plugin]:
        """Those that were added with `add`, and are still registered."""
        return [plugin for name, plugin in self._named.items() if self.has_plugin(name)]

    @property
    def ever_named(self) -> list[Plugin]:
        """With those that were unregistered since."""
        return list(self._named.values())

    @property
    def store(self) -> Plugin | None:
        return next((plugin for plugin in self.named if plugin.is_store), None)

    def add(self, name: str, instance: object, origin: str | None = None) -> Plugin:
        """Register and check a plugin of any family. A mistake in it raises `ConfigError`."""
        try:
            plugin = self._register(name, instance, origin)
        except pluggy.PluginValidationError as error:
            # A specification that this plugin adds can show a mistake in an earlier one.
            culprit = next((p for p in self.named if p.instance is error.plugin), None)
            who = subject(culprit.name, culprit.origin) if culprit else subject(name, origin)
            problem = " ".join(str(error).split()[2:])
            raise ConfigError(
                f"{who} does not fit a hook's specification: {problem}. "
                "Correct it, or upgrade traincore if the plugin was written for a newer one."
            ) from None
        except TraincoreError:
            raise
        except Exception as error:
            who = subject(name, origin)
            raise ConfigError(f"{who} cannot be registered: {describe(error)}.") from None
        plugin.check()
        self._named[name] = plugin
        return plugin

    def check_hook_names(self, plugin: Plugin) -> None:
        """Raise `ConfigError` if it implements a hook that neither the core nor a plugin offers."""
        known = [caller.name for caller in self._callers() if caller.spec is not None]
        for hook, implementation in plugin.hooks.items():
            if hook not in known and not implementation.optionalhook:
                fix = suggest(hook, known) or f" The hooks are: {', '.join(known)}."
                raise ConfigError(
                    f"{subject(plugin.name, plugin.origin)} implements {hook}, which is not a "
                    f"hook.{fix} If another plugin offers it, turn that one on."
                )

    # Calling

    @property
    def store_hooks(self) -> StoreHooks:
        """Pass arguments by name."""
        return cast(StoreHooks, self.hook)

    def sink_hooks(self, sink: Plugin) -> SinkHooks:
        """Hooks that call this sink and no other. Pass arguments by name."""
        calls = {hook: partial(self._call_sink, sink, hook) for hook in hooks_of(SinkHooks)}
        return cast(SinkHooks, SimpleNamespace(**calls))

    def takes_columns(self, sink: Plugin) -> bool:
        """Whether all code that sees this sink's records has asked for them by column.

        Any other code gets a list, which a wrapper may have been written to change in place.
        """
        chosen = self._implementations_for(sink, self.hook.write_records)
        return not self.monitors and all(is_by_column(each.function) for each in chosen)

    # pluggy's own methods

    def register(self, plugin: object, name: str | None = None) -> str | None:
        """Register a further plugin, to be called after the others. It is not saved."""
        name = name or self.get_canonical_name(plugin)
        if plugin is None or self.is_blocked(name):
            return None
        added = self._register(name, plugin, None)
        if added.is_sink or added.is_store:
            self.unregister(name=name)
            raise ConfigError(
                f"{type(plugin).__name__} is a sink or a store, which a run must know from its "
                "start. Pass it in plugins= or extra_plugins=."
            )
        return name

    def unregister(self, plugin: object = None, name: str | None = None) -> Any:
        removed = super().unregister(plugin, name)
        self.on_change()
        return removed

    def get_name(self, plugin: object) -> str | None:
        return next((name for name, each in self.list_name_plugin() if each is plugin), None)

    def add_hookspecs(self, module_or_class: Any) -> None:
        # Two instances of one plugin offer the same hooks.
        if module_or_class not in self._specifications:
            super().add_hookspecs(module_or_class)
            self._specifications.append(module_or_class)

    def add_hookcall_monitoring(self, before: Any, after: Any) -> Callable[[], None]:
        remove, earlier = super().add_hookcall_monitoring(before, after), self.monitors

        def undo() -> None:
            remove()  # which also removes those that were added later
            self.monitors = earlier
            self.on_change()

        self.monitors += 1
        self.on_change()
        return undo

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # `validate` is called directly, but authors naturally mark it like the rest.
        if name == "validate" or name.startswith("__"):
            return None
        return super().parse_hookimpl_opts(plugin, name)

    def _register(self, name: str, instance: object, origin: str | None) -> Plugin:
        super().register(self._distinct(instance), name)
        order = {registered: index for index, (registered, _) in enumerate(self.list_name_plugin())}
        hooks = {}
        for caller in self._callers():
            for implementation in caller.get_hookimpls():
                if implementation.plugin_name == name:
                    hooks[caller.name] = implementation
                    sort_implementations(caller, lambda each: _rank(each, order[each.plugin_name]))
        self.on_change()
        return Plugin(name, instance, hooks, origin)

    def _distinct(self, instance: object) -> object:
        """pluggy refuses a plugin that equals another, as two instances of a dataclass can.

        The second instance of such a class is registered as a namespace of its hooks.
        """
        others = (each for _, each in self.list_name_plugin() if each is not instance)
        compares_values = type(instance).__eq__ not in (object.__eq__, SimpleNamespace.__eq__)
        if not compares_values or type(instance) not in map(type, others):
            return instance
        marked = (name for name in dir(instance) if self.parse_hookimpl_opts(instance, name))
        return SimpleNamespace(**{name: getattr(instance, name) for name in marked})

    def _callers(self) -> list[HookCaller]:
        """The core's hooks in the order of their specifications, then those of plugins."""
        callers = vars(self.hook)
        return [callers[name] for name in dict.fromkeys([*FAMILY_OF_HOOK, *callers])]

    def _call_sink(self, sink: Plugin, hook: str, **arguments: object) -> Any:
        caller = getattr(self.hook, hook)
        return call_implementations(caller, self._implementations_for(sink, caller), arguments)

    def _implementations_for(self, sink: Plugin, caller: HookCaller) -> list[HookImpl]:
        others = {name for name, plugin in self._named.items() if plugin.is_sink} - {sink.name}
        return [each for each in caller.get_hookimpls() if each.plugin_name not in others]


def _rank(implementation: HookImpl, index: int) -> tuple[bool, int, int]:
    """A sort key by which the highest is called first. The first `trylast` is the very last."""
    if implementation.trylast:
        return is_wrapper(implementation), 0, index
    return is_wrapper(implementation), 1 + implementation.tryfirst, -index
