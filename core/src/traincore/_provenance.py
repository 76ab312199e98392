"""Where an attempt came from: code, command, versions and devices."""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import traincore
from traincore._messages import HIDDEN, is_secret_name, keep_secret, redact

_GIT_TIMEOUT = 3.0


def provenance() -> dict[str, Any]:
    return {
        "command": without_secrets(sys.argv),
        "git": _git(),
        "versions": {
            "python": platform.python_version(),
            "traincore": traincore.__version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "cuda": torch.version.cuda,
        },
        "devices": _devices(),
    }


def without_secrets(command: Sequence[str]) -> list[str]:
    """Hide the values of `--api-key X`, `--token=X` and `wandb.password=X`."""
    words = []
    follows_secret_flag = False
    for word in command:
        name, has_value, value = word.partition("=")
        if follows_secret_flag and not word.startswith("--"):
            keep_secret(word, guessed=True)
            words.append(HIDDEN)
        elif has_value and is_secret_name(name):
            keep_secret(value, guessed=True)
            words.append(f"{name}={HIDDEN}")
        else:
            words.append(word)
        follows_secret_flag = word.startswith("-") and not has_value and is_secret_name(name)
    return [redact(word) for word in words]


def _git() -> dict[str, Any] | None:
    """The state of the repository that holds the script, or else the working directory."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "script")
    in_project = "site-packages" not in script.parts
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(
            command,
            cwd=script.parent if in_project else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT,
            check=True,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    commit = next((line.split()[-1] for line in lines if line.startswith(b"# branch.oid")), b"")
    return {
        "commit": commit.decode() if commit.isalnum() else None,
        "dirty": any(not line.startswith(b"#") for line in lines),
    }


def _devices() -> list[str]:
    devices = [f"cpu ({platform.machine()}, {os.cpu_count()} cores)"]
    # Asking for names any earlier would start CUDA, which must not happen before a fork.
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        devices += [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    elif count := torch.cuda.device_count():
        devices += ["cuda"] * count
    return devices + (["mps"] if torch.backends.mps.is_available() else [])
