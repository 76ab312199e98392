"""Where an attempt came from: code, command, versions and devices."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from traincore._utils.messages import HIDDEN, is_secret_name, keep_secret, redact
from traincore._version import __version__

_GIT_TIMEOUT = 3.0
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_NAME = re.compile(r"[\w.+-]+")
_INNER_SETTING = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]+)["']?\s*[=:]\s*"""
    r"""(?=(["'])(?P<quoted>.+?)\2|(?P<bare>[^\s,;&"'{}]+))"""
)


def provenance() -> dict[str, Any]:
    return {
        "command": without_secrets(sys.argv),
        "git": _git(),
        "versions": {
            "python": platform.python_version(),
            "traincore": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "cuda": torch.version.cuda,
        },
        "devices": _devices(),
    }


def without_secrets(command: Sequence[str]) -> list[str]:
    """Hide the values of `--api-key X`, `--token=X`, `wandb.password=X` and `WANDB.API_KEY X`."""
    words = list(command[:1])
    for before, word in pairwise(command):
        name, has_value, value = word.partition("=")
        if _asks_for_secret(before) and before != command[0] and not word.startswith("--"):
            words.append(_hide(word))
        elif has_value and _NAME.fullmatch(name) and is_secret_name(name):
            words.append(f"{name}={_hide(value)}")
        else:
            words.append(_hide_inner_settings(word))
    return [redact(word) for word in words]


def _asks_for_secret(word: str) -> bool:
    # A lone word such as `token` is more likely a value than a name.
    return bool(_NAME.fullmatch(word)) and not word.isalpha() and is_secret_name(word)


def _hide_inner_settings(word: str) -> str:
    """As in a URL's query, a list of overrides, or JSON."""
    for setting in reversed(list(_INNER_SETTING.finditer(word))):
        if is_secret_name(setting["name"]):
            start, end = setting.span("quoted" if setting["quoted"] else "bare")
            word = f"{word[:start]}{_hide(word[start:end])}{word[end:]}"
    return word


def _hide(secret: str) -> str:
    keep_secret(secret, guessed=True)
    return HIDDEN


def _git() -> dict[str, Any] | None:
    """The state of the repository that holds the script, or else the working directory."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    is_users = script.is_absolute() and _INSTALLED.isdisjoint(script.parts)
    ask = partial(_ask_git, script.parent if is_users else None)
    # Empty before the first commit. Asked apart, as comparing a large tree may take too long.
    commit = ask("rev-parse", "--revs-only", "HEAD")
    if commit is None:
        return None
    # Untracked files are mostly the runs' own, so only the script counts among them.
    changes = ask("status", "--porcelain", "-uno")
    if changes == "" and is_users:
        changes = ask("ls-files", "--others", "--exclude-standard", f":(literal){script.name}")
    return {"commit": commit or None, "dirty": None if changes is None else bool(changes)}


def _ask_git(folder: Path | None, *arguments: str) -> str | None:
    try:
        return subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_GIT_TIMEOUT,
            check=True,
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _devices() -> list[str]:
    devices = [f"cpu ({platform.machine()}, {os.cpu_count()} cores)"]
    # Asking for names any earlier would start CUDA, which must not happen before a fork.
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        devices += [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    elif count := torch.cuda.device_count():
        devices += ["cuda"] * count
    return devices + (["mps"] if torch.backends.mps.is_available() else [])
