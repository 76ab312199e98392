"""Keeping a checked run away from the real folder, and from everything outside the machine."""

import os
import sys
from collections.abc import Collection
from functools import wraps
from pathlib import Path
from typing import Any

import pluggy
import torch

from traincore import ConfigError
from traincore_check_resume._plan import PLUGIN, STORE

_SINK_HOOKS = {"open_sink", "write_records", "handle_event", "flush_sink", "close_sink"}
_STORE_HOOKS = {
    *("prepare_folder", "list_checkpoints", "load_checkpoint", "set_aside_checkpoints"),
    *("open_store", "save_checkpoint", "save_shards", "wait_for_checkpoints", "close_store"),
}
_ESSENTIAL_STORE_HOOKS = {"list_checkpoints", "load_checkpoint", "save_checkpoint"}
_LOCAL_PACKAGES = {"traincore_checkpoint", "traincore_console", "traincore_csv"}
"""Their plugins write only to the run's folder and the terminal, once the mirror is off."""

# Audit events that change a file, each with the places of its paths among the event's arguments.
_CHANGES = {
    "open": (0,),
    "os.link": (1,),
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.rename": (0, 1),
    "os.rmdir": (0,),
    "os.symlink": (1,),
    "os.truncate": (0,),
    "shutil.rmtree": (0,),
}


def turn_off_outputs(manager: pluggy.PluginManager, kept: Collection[str]) -> list[str]:
    """Unregister each sink and store that could reach outside, and return their names.

    The command names the local store after this plugin. It stays only to replace another store.
    """
    plugins: dict[str, Any] = {name: it for name, it in manager.list_name_plugin() if it}
    names = list(plugins)
    is_store_added = STORE in names[names.index(PLUGIN) :]
    turned_off, lost_store = [], None
    for name, plugin in plugins.items():
        if _package_of(plugin) == "traincore_checkpoint":
            plugin.mirror = None
        is_added = name == STORE and is_store_added
        if name in kept or is_added or _package_of(plugin) in _LOCAL_PACKAGES:
            continue
        if (hooks := _hooks_of(manager, name)) & (_SINK_HOOKS | _STORE_HOOKS):
            if _is_store(manager, name, hooks):
                lost_store = name
            manager.unregister(name=name)
            turned_off.append(name)
    if lost_store is None and is_store_added:
        manager.unregister(name=STORE)
    if lost_store is not None and STORE not in plugins:
        raise ConfigError(
            f"check-resume cannot tell where the store {lost_store!r} writes, and cannot replace "
            f"it while {STORE!r} is turned off. If it writes only to the run's folder, pass "
            f"--keep-plugin {lost_store}."
        )
    return turned_off


def has_store(manager: pluggy.PluginManager) -> bool:
    names = (name for name, plugin in manager.list_name_plugin() if plugin)
    return any(_is_store(manager, name, _hooks_of(manager, name)) for name in names)


class FolderGuard:
    """Makes Python and `torch.save` refuse to change the real folders. Other compiled code can."""

    def __init__(self, scratch: Path) -> None:
        self.folders: set[Path] = set()
        self._scratch = scratch
        sys.addaudithook(self._on_audit_event)
        save = torch.save

        @wraps(save)
        def guarded_save(obj: object, f: Any, *args: Any, **named: Any) -> None:
            self._refuse(f)
            save(obj, f, *args, **named)

        torch.save = guarded_save  # it opens a path in C++, which raises no audit event

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _CHANGES or _is_relative_to_descriptor(event, arguments):
            return
        if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            for place in _CHANGES[event]:
                self._refuse(arguments[place])

    def _refuse(self, file: object) -> None:
        if not isinstance(file, str | bytes | os.PathLike):
            return
        path = Path(os.path.realpath(os.fsdecode(file)))
        if any(map(path.is_relative_to, self.folders)) and not path.is_relative_to(self._scratch):
            raise PermissionError(
                f"check-resume keeps the script from changing {path}, in the run's real folder. "
                "Write under run.folder, which is the scratch folder now."
            )


def _is_relative_to_descriptor(event: str, arguments: tuple[Any, ...]) -> bool:
    """`shutil.rmtree` removes files in this way, by names that are not relative to the cwd."""
    return event in ("os.remove", "os.rmdir") and arguments[1] >= 0


def _hooks_of(manager: pluggy.PluginManager, name: str) -> set[str]:
    return {caller.name for caller in manager.get_hookcallers(manager.get_plugin(name)) or ()}


def _is_store(manager: pluggy.PluginManager, name: str, hooks: set[str]) -> bool:
    saving = (it for it in manager.hook.save_checkpoint.get_hookimpls() if it.plugin_name == name)
    is_saving = any(not it.wrapper and not it.hookwrapper for it in saving)
    return is_saving and hooks >= _ESSENTIAL_STORE_HOOKS


def _package_of(plugin: object) -> str:
    return type(plugin).__module__.partition(".")[0]
