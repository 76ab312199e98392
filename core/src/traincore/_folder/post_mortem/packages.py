"""The installed packages' versions."""

import os
import re
import sys
from contextlib import suppress
from importlib.metadata import PathDistribution
from pathlib import Path

_METADATA = re.compile(r"(?P<name>[^-]+)(?:-(?P<version>[^-]+).*)?\.(?:dist|egg)-info")


def installed_packages() -> str:
    """A line `name==version` for each. Of two with one name, the one that `import` finds counts.

    The versions come from folders' names. `importlib.metadata` would parse a file for each, which
    takes a hundred times as long.
    """
    versions: dict[str, str] = {}
    for folder in [entry or "." for entry in sys.path if isinstance(entry, str)]:
        with suppress(OSError, ValueError):  # not every entry is a folder
            for found in filter(None, map(_METADATA.fullmatch, os.listdir(folder))):  # noqa: PTH208
                name = re.sub(r"[_.]+", "-", found["name"]).lower()
                version = found["version"] or _version_inside(Path(folder, found[0]))
                versions.setdefault(name, version)
    return "".join(f"{name}=={version}\n" for name, version in sorted(versions.items()))


def _version_inside(path: Path) -> str:
    text = PathDistribution(path).read_text("PKG-INFO") or ""
    found = re.search(r"^Version: (\S+)", text, re.MULTILINE)
    return found[1] if found else "unknown"
