import os
import platform
import sys

import torch

from benchmarks import (
    cuda,
    frozen,
    lightning_trainer,
    ranks,
    reading,
    release,
    resume_check,
    resume_memory,
    saving,
    scale,
    sharded,
    snapshots,
    steps,
    transformers_trainer,
)

GROUPS = {
    "steps": steps,
    "check": resume_check,
    "saving": saving,
    "snapshots": snapshots,
    "frozen": frozen,
    "memory": resume_memory,
    "scale": scale,
    "reading": reading,
    "ranks": ranks,
    "sharded": sharded,
    "lightning": lightning_trainer,
    "transformers": transformers_trainer,
    "cuda": cuda,
    "release": release,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"There is no group {unknown.pop()!r}. Choose among: {', '.join(GROUPS)}.")
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}")
    for name in sys.argv[1:] or GROUPS:
        GROUPS[name].main()
