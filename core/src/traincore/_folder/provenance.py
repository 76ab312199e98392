"""Where an attempt came from: code, command, versions and devices."""

import os
import platform
import subprocess
import sys
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from traincore._folder.command import without_secrets
from traincore._version import __version__

_GIT_TIMEOUT = 3.0
_INSTALLED = frozenset({"site-packages", "dist-packages"})


def ask_git() -> Future[dict[str, Any] | None]:
    """Ask on a thread, so that a large repository's status is read while the state is restored."""
    pool = ThreadPoolExecutor(1, "traincore-git")
    answer = pool.submit(_git)
    pool.shutdown(wait=False)
    return answer


def provenance(git: dict[str, Any] | None) -> dict[str, Any]:
    """The fields that `run.json` records of how this attempt was started."""
    return {
        "command": without_secrets(sys.argv),
        "git": git,
        "versions": {
            "python": platform.python_version(),
            "traincore": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "cuda": torch.version.cuda,
        },
        "devices": _devices(),
    }


def script_checksum() -> str:
    """A checksum of the main script's text, or nothing if it has no file."""
    try:
        return f"{zlib.crc32(Path(sys.modules['__main__'].__file__ or '').read_bytes()):08x}"
    except (AttributeError, OSError):
        return ""


def script_folder() -> Path | None:
    """Where to look for the repository. None stands for the working directory."""
    return script.parent if (script := _user_script()) else None


def _user_script() -> Path | None:
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return script if script.is_absolute() and _INSTALLED.isdisjoint(script.parts) else None


def _git() -> dict[str, Any] | None:
    """The commit and dirtiness of the script's repository, or else the working directory's."""
    git = partial(_run_git, script_folder())
    # This is empty before the first commit. It is a separate call because `status` may time out.
    commit = git("rev-parse", "--revs-only", "HEAD")
    if commit is None:
        return None
    # Untracked files are mostly run folders, so they count only if the script is one of them.
    changes = git("status", "--porcelain", "-uno")
    if changes == "" and (script := _user_script()):
        changes = git("ls-files", "--others", "--exclude-standard", f":(literal){script.name}")
    return {"commit": commit or None, "dirty": None if changes is None else bool(changes)}


def _run_git(folder: Path | None, *arguments: str) -> str | None:
    """The output of a git command, or None if git is missing, fails or takes too long."""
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
    # Asking for a device's name would initialise CUDA, which breaks it in later forks.
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        devices += [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    elif count := torch.cuda.device_count():
        devices += ["cuda"] * count
    return devices + (["mps"] if torch.backends.mps.is_available() else [])
