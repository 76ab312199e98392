"""The `mirror` option's URL, checked without asking the storage."""

import io
import os
import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from traincore import ConfigError

_URL = re.compile(r"([a-z][a-z0-9+._-]*)://(.*[^/])/*", re.DOTALL)
_CREDENTIALS = re.compile(r"(://|^)[^/]*:(?!//).*@|\?", re.DOTALL)  # a password, or a token
_LOCAL = ("file", "local")
_OPTION = "Option 'mirror' of plugin 'checkpoint'"


@dataclass(frozen=True)
class MirrorAddress:
    """A valid URL, with the fsspec driver for its protocol."""

    url: str
    filesystem: type
    options: dict[str, Any] = field(repr=False)
    """fsspec's configuration for this protocol, less what its files say. It may hold secrets."""

    def check_outside(self, run_folder: Path) -> None:
        protocol, _, path = self.url.partition("://")
        if protocol in _LOCAL and Path(path).resolve().is_relative_to(run_folder.resolve()):
            raise ConfigError(f"{_OPTION} leads into the run's own folder. Choose another place.")


def parse_address(url: str) -> MirrorAddress:
    if _CREDENTIALS.search(url):  # checked first, because the other errors quote the URL
        raise ConfigError(
            f"{_OPTION} holds a password or a query. Take it out, and give credentials where the "
            "driver looks for them, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    match = _URL.fullmatch(url)
    if match is None or "::" in url or not url.isprintable() or url != url.strip():
        raise ConfigError(
            f"{_OPTION} is {url!r}. Give one URL, such as s3://bucket/runs/a or file:///mnt/runs/a."
        )
    protocol, path = match.groups()
    if protocol in _LOCAL and not path.startswith("/"):
        raise ConfigError(f"{_OPTION} is {url!r}. Give an absolute path, as in file:///mnt/runs/a.")
    if protocol == "memory":
        raise ConfigError(f"{_OPTION} is {url!r}, which would not outlive the run. Try file://.")
    return MirrorAddress(f"{protocol}://{path}", *_driver_for(protocol))


def _driver_for(protocol: str) -> tuple[type, dict[str, Any]]:
    # fsspec is imported on use, so that a run with no mirror starts faster.
    import fsspec  # type: ignore[import-untyped, unused-ignore]

    try:
        filesystem: type = fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise ConfigError(
            f"{_OPTION} starts with {protocol}://, which fsspec does not know. "
            "Use a protocol such as s3://, gs://, az:// or file://."
        ) from None
    except ImportError as error:
        raise ConfigError(f"{_OPTION} needs a driver for {protocol}://. {error}.") from None
    if not _can_be_sent(filesystem):
        raise ConfigError(
            f"The driver for {protocol}:// is defined in the script, or in a function. Move it to "
            "the top of a module, so that the mirror's process can import it."
        )
    options = _options_outside_files(filesystem)
    for name, value in options.items():
        if not _can_be_sent(value):
            raise ConfigError(
                f"fsspec's option {name!r} for {protocol}:// cannot be pickled for the mirror's "
                "process. Give plain values, or functions and classes from a module other than the "
                "script. In place of a session or a client, give the settings that make one."
            )
    return filesystem, options


def _options_outside_files(filesystem: type) -> dict[str, Any]:
    """Each of the mirror's processes reads fsspec's files itself, to find a renewed token."""
    from fsspec import config

    files: dict[str, Any] = {}
    config.set_conf_files(os.environ.get("FSSPEC_CONFIG_DIR", config.default_conf_dir), files)
    from_files = config.apply_config(filesystem, {}, files).items()
    options = config.apply_config(filesystem, {}).items()
    return dict(option for option in options if option not in from_files)


class _PicklerForAnotherProgram(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if getattr(value, "__module__", None) == "__main__":
            raise pickle.PicklingError
        return NotImplemented


def _can_be_sent(value: object) -> bool:
    try:
        _PicklerForAnotherProgram(io.BytesIO()).dump(value)
    except Exception:  # an object's own `__reduce__` may raise anything
        return False
    return True
