"""The `traincore` command. Each subcommand is imported only when it is called."""

import sys
from importlib import import_module
from typing import Any

import click

from traincore._folder.command import without_secrets
from traincore._plugins.discovery import COMMANDS, Catalog
from traincore._types.errors import TraincoreError
from traincore._utils.messages import keep_environment_secrets, redact
from traincore._version import __version__

# By name: the module that holds it as `command`, and its line in the help.
_BUILT_IN = {
    "fork": ("fork", "Make a new run from a checkpoint of another."),
    "list-plugins": ("list_plugins", "List the installed plugins, or describe one."),
    "new-plugin": ("new_plugin", "Start a plugin package of your own."),
    "replay": ("replay", "Send a run's history to a sink."),
    "rewind": ("rewind", "Make a run go on from an earlier checkpoint."),
    "save": ("save", "Make a live run save a checkpoint."),
    "stop": ("stop", "Make a live run save and stop."),
}


class _Commands(click.Group):
    """The built-in commands and those of installed plugins, each imported when it is called."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_BUILT_IN, *Catalog(COMMANDS).names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _BUILT_IN:
            command = import_module(f"{__name__}.{_BUILT_IN[cmd_name][0]}").command
        elif cmd_name in (catalog := Catalog(COMMANDS)).names:
            command = catalog.find(cmd_name).load()
        else:
            return None
        if not isinstance(command, click.Command):
            raise click.ClickException(f"The entry point {cmd_name!r} is not a click command.")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        added = {each.name: f"From {each.origin()}." for each in Catalog(COMMANDS).installed}
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in _BUILT_IN.items()])
        if added:
            with formatter.section("Commands from plugins"):
                formatter.write_dl(list(added.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TraincoreError as error:
            raise click.ClickException(redact(str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Logging, checkpoints and notifications for any PyTorch training loop."""
    # So that `redact` hides these secrets in whatever a command prints.
    keep_environment_secrets()
    without_secrets(sys.argv)
