"""The `mirror` option's URL, checked without any I/O."""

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
    """What fsspec's configuration has for this protocol, which may include credentials."""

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
    if filesystem.__module__ == "__main__":
        raise ConfigError(
            f"The driver for {protocol}:// is defined in the script. Move it into a module, so "
            "that the mirror's process can import it."
        )
    return filesystem, fsspec.config.apply_config(filesystem, {})
