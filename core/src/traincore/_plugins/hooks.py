"""A typed way to call the hooks of a group of plugins, in the order they were named."""

import inspect
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import pluggy

from traincore._plugins.hookspecs import (
    FAMILY_OF_HOOK,
    ControlHooks,
    SinkHooks,
    StoreHooks,
    hookimpl,
    hooks_of,
)
from traincore._plugins.manager import Manager, Plugin
from traincore._types.errors import ConfigError, suggest

_HOT = ("on_step_", "on_batch_")
_COUNTED_IN_STEPS = (*_HOT, "on_evaluation_")


class Hooks(ControlHooks, StoreHooks, SinkHooks):
    """Each specification's method calls its implementations.

    Pass arguments by name, but by position to the hooks of steps and batches. A hook that nobody
    implements is the specification's own empty method.
    """

    def __init__(self, plugins: Iterable[Plugin] = ()) -> None:
        self.watches_batches = False
        """Whether any hook comes before a step's end. Even an empty call costs a step something."""
        self.watches_step_ends = False
        self._plugins = list(plugins)
        if self._plugins:
            self._connect()

    def add(self, plugin: Plugin) -> None:
        self._plugins.append(plugin)
        self._connect()

    def _connect(self) -> None:
        manager = Manager()
        last_first = reversed(list(enumerate(self._plugins)))  # as pluggy calls the last first
        for index, plugin in last_first:
            manager.register(plugin.instance, f"{plugin.name} ({index})")
        for hook in FAMILY_OF_HOOK:
            caller = getattr(manager.hook, hook)
            if caller.get_hookimpls():
                self.watches_batches |= hook.startswith(("on_step_start", "on_batch_"))
                self.watches_step_ends |= hook == "on_step_end"
                setattr(self, hook, _by_position(caller) if hook.startswith(_HOT) else caller)


def _by_position(caller: pluggy.HookCaller) -> Callable[..., object]:
    """Pluggy's order, without its layers: just after a real step they cost 30 microseconds."""
    assert caller.spec is not None
    offered, implementations = caller.spec.argnames, caller.get_hookimpls()[::-1]
    if any(each.wrapper or each.hookwrapper or each.kwargnames for each in implementations):
        return lambda *values: caller(**dict(zip(offered, values, strict=True)))
    if [each.argnames for each in implementations] == [offered]:
        return implementations[0].function
    calls = [(each.function, [*map(offered.index, each.argnames)]) for each in implementations]

    def call(*values: object) -> None:
        for function, places in calls:
            function(*map(values.__getitem__, places))

    return call


def function_plugin(event: str, function: Callable[..., object], every: int) -> Plugin:
    """Make a plugin of a plain function that takes any of a control hook's arguments."""
    hook = event if event.startswith("on_") else f"on_{event}"
    events = [name.removeprefix("on_") for name in hooks_of(ControlHooks)]
    if FAMILY_OF_HOOK.get(hook) != "control":
        raise ConfigError(
            f"run.on has no event {event!r}.{suggest(event, events)} "
            f"The events are: {', '.join(events)}."
        )
    if every > 1 and not hook.startswith((*_COUNTED_IN_STEPS, "on_epoch_")):
        raise ConfigError(f"every= counts steps or epochs, so it does not apply to {event!r}.")
    name = getattr(function, "__name__", type(function).__name__)
    specification = inspect.signature(getattr(ControlHooks, hook))
    offered = list(specification.parameters)[1:]
    wanted = _wanted_arguments(function, name, offered)

    def call(*values: Any) -> None:
        run = values[0]
        if (run.step if hook.startswith(_COUNTED_IN_STEPS) else run.epoch + 1) % every == 0:
            function(**{n: v for n, v in zip(offered, values, strict=True) if n in wanted})

    implementation = hookimpl(_WITH_ARGUMENTS[offered[-1]](call))
    return Plugin(name, SimpleNamespace(**{hook: implementation}), (hook,))


# pluggy reads an implementation's arguments from its code, so each list of them is spelt out.
_WITH_ARGUMENTS: dict[str, Callable[[Callable[..., None]], Callable[..., None]]] = {
    "run": lambda call: lambda run: call(run),
    "batch": lambda call: lambda run, batch: call(run, batch),
    "metrics": lambda call: lambda run, metrics: call(run, metrics),
    "checkpoint": lambda call: lambda run, checkpoint: call(run, checkpoint),
    "outcome": lambda call: lambda run, outcome: call(run, outcome),
}


def _wanted_arguments(function: Callable[..., object], name: str, offered: list[str]) -> set[str]:
    wanted = set()
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            return set(offered)
        if parameter.name in offered and parameter.kind is not parameter.POSITIONAL_ONLY:
            wanted.add(parameter.name)
        elif parameter.default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL:
            raise ConfigError(
                f"{name} takes {parameter.name!r}, which this hook does not pass. "
                f"It may take, by name, any of: {', '.join(offered)}."
            )
    return wanted
