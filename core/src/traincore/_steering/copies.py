"""Bringing the logs and the mirror up to date with a folder that was changed with no live run."""

from contextlib import suppress
from pathlib import Path

from traincore._folder.rewinds import plugins_of
from traincore._folder.run_file import read_run_file
from traincore._plugins.discovery import Catalog
from traincore._plugins.hookspecs import StoreHooks
from traincore._plugins.loader import add_installed, validate
from traincore._plugins.manager import PluginManager
from traincore._sinks.replay import catch_up
from traincore._types.errors import TraincoreError
from traincore._utils.messages import warn

_TIMEOUT = 600.0


def update_copies(folder: Path, store: StoreHooks | None) -> None:
    """Call it with the folder locked. What fails is a warning, as the next start catches up.

    Of the sinks, it updates only those that write nowhere but in the folder. The options that say
    where the others send are the script's, and are not recorded.
    """
    run, catalog = read_run_file(folder), Catalog()
    assert run is not None
    for name in plugins_of(run):
        if name == run.store or not _is_local_sink(catalog, name):
            continue
        try:
            manager = PluginManager()
            validate(sink := add_installed(manager, catalog.find(name), {}, {}))
            catch_up(folder, run, manager, sink, timeout=_TIMEOUT)
        except TraincoreError as error:
            warn(f"sink {name!r} is behind until the next start: {error}")
    if store is not None:
        store.publish_folder(folder=folder)


def _is_local_sink(catalog: Catalog, name: str) -> bool:
    with suppress(TraincoreError):  # this machine need not have the run's plugins
        return name in catalog.names and getattr(catalog.find(name).load(), "is_local", 0) is True
    return False
