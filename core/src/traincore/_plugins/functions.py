"""Plain functions as control hooks, for `run.on`."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from traincore._plugins.hookspecs import FAMILY_OF_HOOK, ControlHooks, hookimpl, hooks_of
from traincore._types.errors import ConfigError, suggest

_COUNTED_IN_STEPS = ("on_step_", "on_batch_", "on_evaluation_")


def function_plugin(event: str, function: Callable[..., object], every: int) -> object:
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
    return SimpleNamespace(__name__=f"{name} ({id(call)})", **{hook: implementation})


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
