"""Making a run's plugins from what the script, the config file and the environment name."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from traincore._plugins import config
from traincore._plugins.discovery import DEFAULT_PLUGINS, FIRST_PARTY, Catalog, Installed
from traincore._plugins.manager import PluginManager
from traincore._plugins.options import Setting, accept_settings, options_of
from traincore._plugins.plugin import Plugin
from traincore._types.errors import ConfigError, TraincoreError
from traincore._utils.messages import describe, warn

PluginChoice = Sequence[object] | Mapping[str, object] | None


def load_plugins(
    choice: PluginChoice,
    config_file: str | os.PathLike[str] | None = None,
    extra: PluginChoice = None,
) -> PluginManager:
    """Register the chosen plugins or the defaults, then the extra ones, then the environment's."""
    catalog = Catalog()
    if choice is None:
        choice = [name for name in DEFAULT_PLUGINS if name in catalog.names]
    named = _by_name(choice, catalog, {})
    named = _by_name(() if extra is None else extra, catalog, named)
    named |= {name: {} for name in config.names_in("TRAINCORE_PLUGINS") if name not in named}
    disabled = config.names_in("TRAINCORE_DISABLE")
    turned_off = [name for name, given in named.items() if given is False]
    from_file = config.file_settings(config_file)

    known = {*catalog.names, *FIRST_PARTY, *named.keys() - turned_off}
    config.check_environment(known)
    sources = {"TRAINCORE_DISABLE": disabled, "plugins=": turned_off, "The config file": from_file}
    for source, names in sources.items():
        for name in names:
            if name not in known:
                raise ConfigError(f"{source} names {name!r}. {catalog.explain_missing(name)}")
    for name in from_file:
        if name not in named and name not in disabled:
            warn(f"the config file has options for {name!r}, which is off. Name it to turn it on.")

    manager = PluginManager()
    for name in (*disabled, *turned_off):
        manager.set_blocked(name)
    for name, given in named.items():
        if manager.is_blocked(name):
            continue
        if isinstance(given, Mapping):
            add_installed(manager, catalog.find(name), from_file.get(name, {}), given)
        else:
            manager.add(name, _configured(name, given))
    for plugin in manager.named:
        manager.check_hook_names(plugin)
    return manager


def check_one_store(manager: PluginManager) -> None:
    if len(stores := [plugin.name for plugin in manager.named if plugin.is_store]) > 1:
        raise ConfigError(f"{' and '.join(stores)} all store checkpoints. Turn on only one.")


def add_installed(
    manager: PluginManager,
    installed: Installed,
    from_file: Mapping[str, Setting],
    from_python: Mapping[str, object],
) -> Plugin:
    """Make an installed plugin with its options, and register it."""
    name, factory = installed.name, installed.load()
    options = options_of(factory)
    in_python = {option: Setting(value, "plugins=") for option, value in from_python.items()}
    values: dict[str, object] = {}
    for settings in (from_file, in_python, config.environment_settings(name)):
        values |= accept_settings(name, options, settings)
    for option in options.values():
        if option.is_required and option.name not in values:
            raise ConfigError(
                f"Plugin {name!r} needs the option {option.name!r}. Set it in plugins=, in the "
                f"config file, or as {config.variable_stem(name)}__{option.name.upper()}."
            )
    return manager.add(name, installed.make(factory, values), installed.origin())


def validate(plugin: Plugin) -> None:
    """Call the plugin's own `validate`, if it has one."""
    try:
        getattr(plugin.instance, "validate", lambda: None)()
    except TraincoreError:
        raise
    except Exception as error:
        raise ConfigError(f"Plugin {plugin.name!r} is not ready: {describe(error)}") from None


def _configured(name: str, instance: object) -> object:
    """Check an instance's options, and set those that the environment gives."""
    if isinstance(instance, type):
        raise ConfigError(f"plugins= holds the class {instance.__name__}. Pass an instance of it.")
    if isinstance(instance, bool | int | float | str | list | tuple):
        raise ConfigError(
            f"plugins= gives {name!r} a {type(instance).__name__}. "
            "Give it a mapping of options ({} for the defaults), an instance, or False."
        )
    options = options_of(type(instance))
    # A field that was not declared with `option` is not checked.
    current = {
        option.name: Setting(getattr(instance, option.name), "its constructor")
        for option in options.values()
        if option.help or option.secret
    }
    accept_settings(name, options, current)
    for option, value in accept_settings(name, options, config.environment_settings(name)).items():
        object.__setattr__(instance, option, value)
    return instance


def _by_name(choice: object, catalog: Catalog, earlier: dict[str, object]) -> dict[str, object]:
    """Add the choice to the earlier plugins. It replaces those that it gives the same name."""
    named: dict[str, object] = {}
    for name, given in _entries(choice):
        if name is None:
            if any(given is other for other in named.values()):
                raise ConfigError(f"plugins= holds one {type(given).__name__} twice. Remove one.")
            name = stem = catalog.name_of(given) or type(given).__name__
            count = 1
            while name in named or not isinstance(earlier.get(name, {}), Mapping | bool):
                count += 1
                name = f"{stem}-{count}"
        elif not isinstance(name, str):
            raise ConfigError(f"plugins= has the key {name!r}. Its keys are plugins' names.")
        elif name in named:
            raise ConfigError(f"plugins= names {name!r} twice. Remove one.")
        named[name] = {} if given is None else given
    return earlier | named


def _entries(choice: object) -> Iterator[tuple[Any, object]]:
    if isinstance(choice, Mapping):
        yield from choice.items()
    elif isinstance(choice, Sequence) and not isinstance(choice, str):
        for item in choice:
            if isinstance(item, Mapping):
                yield from item.items()
            else:
                yield (item, {}) if isinstance(item, str) else (None, item)
    else:
        raise ConfigError(
            f"plugins= is a {type(choice).__name__}. "
            "Pass a list of names and instances, or a mapping of name to options."
        )
