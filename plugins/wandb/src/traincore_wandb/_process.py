"""Starting the child process that runs the W&B SDK.

Inside the trainer, the SDK would patch `sys.stdout`, `sys.exit` and `sys.excepthook`, upload the
command line, hold the GIL for every row, and wait for its server at exit with no limit.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from traincore import ClientProcess


def start_sdk_process(
    folder: Path, defaults: Mapping[str, str], time_left: Callable[[], float | None]
) -> ClientProcess:
    """Start an `SdkSession` whose files go to `folder`. The environment overrides `defaults`."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = {
        "WANDB_CACHE_DIR": str(folder / "cache"),
        "WANDB_DATA_DIR": str(folder / "data"),
        **defaults,
        **os.environ,
    }
    environment.pop("WANDB_SERVICE", None)  # that service is another process's to end
    return ClientProcess(
        "traincore_wandb._session:SdkSession",
        environment=environment,
        log=folder / "client.log",
        time_left=time_left,
    )
