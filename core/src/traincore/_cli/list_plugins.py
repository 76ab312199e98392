"""`traincore list-plugins`."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from traincore._plugins.discovery import Catalog, Installed
from traincore._types.errors import ConfigError

if TYPE_CHECKING:  # the plain listing imports neither pluggy nor any plugin
    from traincore._plugins.manager import PluginManager
    from traincore._plugins.plugin import Plugin


@click.command("list-plugins")
@click.argument("name", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--check", is_flag=True, help="Load each plugin, and report those that are broken.")
def command(name: str | None, as_json: bool, check: bool) -> None:
    """List the installed plugins, or describe the hooks and options of NAME."""
    catalog = Catalog()
    if name is not None:
        details = _details(catalog, name)
        click.echo(json.dumps(details, indent=2, default=str) if as_json else _describe(details))
        return
    rows: list[dict[str, Any]] = [each.metadata() for each in catalog.installed]
    for row in rows if check else ():
        row["error"] = _problem(catalog, row["name"])
    click.echo(json.dumps(rows, indent=2) if as_json else _listing(rows))
    if any(row.get("error") for row in rows):
        raise SystemExit(1)


def _problem(catalog: Catalog, name: str) -> str | None:
    try:
        _details(catalog, name)
    except ConfigError as error:
        return str(error)
    return None


def _details(catalog: Catalog, name: str) -> dict[str, Any]:
    from traincore._plugins.manager import PluginManager
    from traincore._plugins.options import options_of, type_name

    installed, manager = catalog.find(name), PluginManager()
    plugin = _add_with_defaults(manager, installed)
    try:
        manager.check_hook_names(plugin)
    except ConfigError:  # another installed plugin may offer the hook
        for other in catalog.installed:
            with suppress(ConfigError):
                _add_with_defaults(manager, other)
        manager.check_hook_names(plugin)
    options = [
        {"name": option.name, "type": type_name(option.type), "meaning": option.help}
        | ({"required": True} if option.is_required else {"default": option.default})
        for option in options_of(installed.load()).values()
    ]
    return installed.metadata() | {"hooks": list(plugin.hooks), "options": options}


def _add_with_defaults(manager: "PluginManager", installed: Installed) -> "Plugin":
    from traincore._plugins.options import options_of

    factory = installed.load()
    # A plugin with a required option cannot be constructed here, but its class has its hooks.
    needs_options = any(option.is_required for option in options_of(factory).values())
    instance = object.__new__(factory) if needs_options else installed.make(factory, {})
    return manager.add(installed.name, instance, installed.origin())


def _listing(rows: list[dict[str, Any]]) -> str:
    if not rows:
        return "No plugins are installed."
    columns = ("name", "version", "distribution", "summary")
    table = [[column.upper() for column in columns], *([row[c] for c in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    if "error" in rows[0]:
        broken = [f"broken: {row['error']}" for row in rows if row["error"]]
        lines += ["", *broken, f"{len(rows) - len(broken)} of {len(rows)} plugins load."]
    return "\n".join(lines)


def _describe(details: dict[str, Any]) -> str:
    lines = ["{name} ({distribution} {version}): {summary}".format_map(details), "", "Hooks:"]
    lines += [f"  {hook}" for hook in details["hooks"]]
    lines += ["", "Options:" if details["options"] else "It has no options."]
    for option in details["options"]:
        default = f" = {option['default']!r}" if "default" in option else " (required)"
        lines.append(f"  {option['name']}: {option['type']}{default}")
        lines += [f"      {option['meaning']}"] if option["meaning"] else []
    return "\n".join(lines)
