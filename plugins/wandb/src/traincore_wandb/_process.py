"""The client in a process of its own, as the sink sees it.

Inside the trainer, the SDK would patch `sys.stdout`, `sys.exit` and `sys.excepthook`, upload the
command line, hold the GIL for every row, and wait for its server at exit with no limit.
"""

import os
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

_POLL_INTERVAL = 0.05
_LAST_MOMENT = 0.25  # seconds before the deadline: enough to end the process and say why


class ClientError(Exception):
    """The client refused or failed a call."""


class ClientGoneError(ClientError):
    """The client's process has ended, and with it all that was in its buffers."""


class ClientProcess:
    def __init__(
        self,
        folder: Path,
        defaults: Mapping[str, str],
        time_left: Callable[[], float | None],
    ) -> None:
        """Its files go to `folder`. The environment has the last word over `defaults`."""
        self._time_left = time_left
        self._log = folder / "client.log"
        folder.mkdir(parents=True, exist_ok=True)
        environment = {
            "WANDB_CACHE_DIR": str(folder / "cache"),
            "WANDB_DATA_DIR": str(folder / "data"),
            **defaults,
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        environment.pop("WANDB_SERVICE", None)  # another process's, which we could not end
        self._connection, theirs = Pipe()
        # `subprocess` waits on a pipe, which a loader's worker forked just then would hold open.
        with theirs, self._log.open("ab") as log:
            streams = enumerate((theirs.fileno(), log.fileno(), log.fileno()))
            self._pid: int | None = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-m", "traincore_wandb._child", str(os.getpid())],
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, file, stream) for stream, file in streams],
                setsid=True,  # out of reach of a signal to the trainer's group
            )

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self._connection.send((method, arguments))
            while not self._connection.poll(_POLL_INTERVAL):
                if (left := self._time_left()) is not None and left < _LAST_MOMENT:
                    self.kill()
                    raise ClientError("W&B did not answer in time")
                if not self._is_alive():
                    raise EOFError
            error, result = self._connection.recv()
        except (EOFError, OSError):
            self.kill()
            raise ClientGoneError(f"the W&B client ended unexpectedly; see {self._log}") from None
        if error:
            raise ClientError(error)
        return result

    def kill(self) -> None:
        """End the process and W&B's service, which would go on retrying for days."""
        pid, self._pid = self._pid, None
        if pid is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
            self._connection.close()

    def _is_alive(self) -> bool:
        try:
            return self._pid is not None and os.waitpid(self._pid, os.WNOHANG) == (0, 0)
        except ChildProcessError:
            return False
