"""Tying `wandb-core`, the SDK's service process, to the child process that runs the SDK.

Each ends when the other does. A service that outlived a killed attempt would still be uploading
when the next attempt asks W&B what it has. A client that outlived its service would lose rows.
"""

import os
import signal
import subprocess
import threading
import time
from typing import Any

_WATCH_INTERVAL = 0.05
_TIME_TO_EXIT = 3.0  # after SIGTERM, the service closes its connections some time before it exits


class ServiceWatcher:
    """Keeps the service in this process group, and kills the group if the service dies.

    It replaces `subprocess.Popen`, so make one only in the child process.
    """

    def __init__(self) -> None:
        self._service: subprocess.Popen[Any] | None = None
        watcher = self

        class PopenInThisGroup(subprocess.Popen[Any]):
            """Ignores `start_new_session`, which the SDK passes only for its service."""

            def __init__(self, *args: Any, start_new_session: bool = False, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                if start_new_session:
                    watcher._service = self

        subprocess.Popen = PopenInThisGroup  # type: ignore[misc]
        threading.Thread(target=self._watch, daemon=True).start()

    def expect_exit(self) -> None:
        """Stop watching, because the service is about to be shut down."""
        self._service = None

    def wait_for_check(self, *, is_disconnected: bool) -> None:
        """Return only if the service is still alive a moment from now."""
        time.sleep(_TIME_TO_EXIT if is_disconnected else 2 * _WATCH_INTERVAL)

    def _watch(self) -> None:
        while True:
            service = self._service
            if service and service.poll() is not None and self._service is service:
                os.killpg(os.getpid(), signal.SIGKILL)
            time.sleep(_WATCH_INTERVAL)
