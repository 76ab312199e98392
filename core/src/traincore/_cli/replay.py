"""`traincore replay`."""

import math
from pathlib import Path

import click

from traincore._folder.run_file import read_run
from traincore._plugins import config
from traincore._plugins.discovery import FIRST_PARTY, Catalog
from traincore._plugins.loader import add_installed, validate
from traincore._plugins.manager import PluginManager
from traincore._plugins.plugin import Plugin
from traincore._sinks.replay import replay
from traincore._types.errors import ConfigError


@click.command("replay")
@click.argument("folder", metavar="RUN", type=click.Path(path_type=Path))
@click.option("--to", "name", metavar="PLUGIN", required=True, help="The sink, such as wandb.")
@click.option("--config", "config_file", metavar="FILE", help="A TOML file of the sink's options.")
@click.option(
    "--all", "from_start", is_flag=True, help="Forget what the sink is known to have taken."
)
@click.option(
    "--timeout", metavar="SECONDS", default=600.0, show_default=True, help="When to give up."
)
def command(
    folder: Path, name: str, config_file: str | None, from_start: bool, timeout: float
) -> None:
    """Send a sink what it lacks of the history of the run in the folder RUN.

    The sink's options come from --config or TRAINCORE_CONFIG, and from TRAINCORE_PLUGIN__OPTION.
    """
    if not 0 < timeout < math.inf:
        raise click.BadParameter("Give a number of seconds above 0.", param_hint="--timeout")
    folder = folder.expanduser().resolve()
    read_run(folder)  # reports a wrong path before any mistake in the sink's options
    manager = PluginManager()
    sink = _load_sink(manager, name, config_file)
    done = replay(folder, manager, sink, from_start=from_start, timeout=timeout)
    rest = "" if done.sent == done.records else " It had the rest, or read them itself."
    click.echo(
        f"Replayed {click.format_filename(folder.name)} ({done.status}) up to step {done.step}: "
        f"sent {name!r} {done.sent:,} of {done.records:,} records.{rest}"
    )


def _load_sink(manager: PluginManager, name: str, config_file: str | None) -> Plugin:
    """Load only this sink. TRAINCORE_PLUGINS and TRAINCORE_DISABLE apply only to runs."""
    catalog = Catalog()
    installed = catalog.find(name)
    known = {*catalog.names, *FIRST_PARTY}
    config.check_environment(known)
    from_file = config.file_settings(config_file)
    for other in from_file:
        if other not in known:
            raise ConfigError(f"The config file names {other!r}. {catalog.explain_missing(other)}")
    plugin = add_installed(manager, installed, from_file.get(name, {}), {})
    if not plugin.is_sink:
        raise ConfigError(
            f"Plugin {name!r} is not a sink, so it takes no history. Choose one such as 'csv'."
        )
    validate(plugin)
    return plugin
