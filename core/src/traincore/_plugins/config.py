"""Settings from outside the script: the TOML file and the environment."""

import codecs
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

from traincore._plugins.options import Setting
from traincore._types.errors import ConfigError, suggest

MAX_FILE_SIZE = 1 << 20
_PREFIX = "TRAINCORE_"


def names_in(variable: str) -> list[str]:
    """The plugins listed in an environment variable."""
    return re.findall(r"[^,\s]+", os.environ.get(variable, ""))


def variable_stem(plugin: str) -> str:
    return _PREFIX + re.sub(r"[^A-Z0-9]", "_", plugin.upper())


def environment_settings(plugin: str) -> dict[str, Setting]:
    prefix = f"{variable_stem(plugin)}__"
    return {
        variable.removeprefix(prefix).lower(): Setting(value, variable, is_text=True)
        for variable, value in os.environ.items()
        if variable.startswith(prefix)
    }


def check_environment(known_plugins: Iterable[str]) -> None:
    """Refuse an option's variable that is for no known plugin, as it would be silently ignored."""
    stems = {variable_stem(plugin): plugin for plugin in known_plugins}
    for variable in os.environ:
        stem, is_option, _ = variable.partition("__")
        if is_option and stem.startswith(_PREFIX) and stem not in stems:
            name = stem.removeprefix(_PREFIX).lower()
            raise ConfigError(
                f"{variable} sets an option of {name!r}, but there is no such plugin."
                f"{suggest(name, stems.values())} Correct or unset the variable."
            )


def file_settings(config: str | os.PathLike[str] | None) -> dict[str, dict[str, Setting]]:
    """The `[plugins.NAME]` tables of the file that `config` or `TRAINCORE_CONFIG` names."""
    if config is None and not (config := os.environ.get("TRAINCORE_CONFIG")):
        return {}
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"config is a {type(config).__name__}. Pass the path of a TOML file.")
    path = Path(config).expanduser()
    document = _parse(path)
    tables = document.pop("plugins", {})
    if document:
        raise ConfigError(
            f"{path} has {next(iter(document))!r} at its top level, which traincore does not read. "
            "Put each plugin's options in a table named [plugins.NAME]."
        )
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise ConfigError(
            f"In {path}, `plugins` must hold only tables, as in [plugins.checkpoint]. "
            "To turn a plugin on, name it in plugins= or in TRAINCORE_PLUGINS."
        )
    return {
        plugin: {name: Setting(value, str(path)) for name, value in table.items()}
        for plugin, table in tables.items()
    }


def _parse(path: Path) -> dict[str, object]:
    text = _read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # The line itself is not shown: it may hold a secret.
        last_line = f"at line {text.rstrip().count(chr(10)) + 1}, the end"
        problem = str(error).replace("at end of document", last_line)
        raise ConfigError(f"{path} is not valid TOML: {problem}. Correct that line.") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config file {path}: {error.strerror}. "
            "Correct config= or TRAINCORE_CONFIG."
        ) from error
    if len(data) > MAX_FILE_SIZE:
        raise ConfigError(f"{path} is over {MAX_FILE_SIZE:,} bytes. Is it the config file?")
    # Windows editors and PowerShell write both kinds of byte order mark.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path} is not UTF-8, at line {line}. Save it as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text)
