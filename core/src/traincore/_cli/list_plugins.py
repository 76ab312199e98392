"""`traincore list-plugins`."""

import dataclasses
import json
from typing import Any

import click

from traincore._plugins.discovery import Catalog, Installed
from traincore._types.errors import ConfigError


@click.command("list-plugins")
@click.argument("name", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--check", is_flag=True, help="Load each plugin, and report those that are broken.")
def command(name: str | None, as_json: bool, check: bool) -> None:
    """List the installed plugins, or describe the hooks and options of NAME."""
    catalog = Catalog()
    if name is not None:
        details = _details(catalog.find(name))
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
        _details(catalog.find(name))
    except ConfigError as error:
        return str(error)
    return None


def _details(installed: Installed) -> dict[str, Any]:
    # Here, so that the plain listing does not pay for them.
    from traincore._plugins.manager import check_plugin
    from traincore._plugins.options import options_of, type_name

    factory = installed.load()
    options = [
        {"name": option.name, "type": type_name(option.type), "meaning": option.help}
        | ({} if option.default is dataclasses.MISSING else {"default": option.default})
        for option in options_of(factory).values()
    ]
    # A plugin that needs options cannot be made here, but its hooks are its class's.
    needs_options = any("default" not in option for option in options)
    instance = object.__new__(factory) if needs_options else installed.make(factory, {})
    plugin = check_plugin(installed.name, instance, installed.origin())
    return installed.metadata() | {"hooks": plugin.hooks, "options": options}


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
