"""The program of the client's process. It answers calls on its standard input.

It lives only as long as both the trainer and W&B's service do. A survivor of a killed attempt
would still be uploading when the next one asks W&B what it has.
"""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NoReturn

_WATCH_INTERVAL = 0.05


class _InOurGroup(subprocess.Popen[Any]):
    """The SDK starts its service in a new session. This keeps it where one kill reaches both."""

    service: subprocess.Popen[Any] | None = None

    def __init__(self, *arguments: Any, start_new_session: bool = False, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if start_new_session:
            _InOurGroup.service = self


def main(trainer: int) -> NoReturn:
    # A scheduler may signal every process of the job. The trainer decides when we are done.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # nothing can prompt
    del sys.argv[1:]
    subprocess.Popen = _InOurGroup  # type: ignore[misc]
    threading.Thread(target=_watch, args=(trainer,), daemon=True).start()

    gc.disable()  # collecting adds a tenth to the time that the SDK takes to import
    from traincore_wandb._session import Session

    gc.freeze()
    gc.enable()

    session = Session(before_teardown=lambda: setattr(_InOurGroup, "service", None))
    reply: tuple[str | None, object]
    try:
        while True:
            method, arguments = connection.recv()
            try:
                reply = None, session.call(method, *arguments)
            except Exception as error:
                time.sleep(2 * _WATCH_INTERVAL)  # if the service's death is the cause, we follow it
                reply = f"{type(error).__name__}: {error}", None
            connection.send(reply)
    except (EOFError, OSError):
        _die()


def _watch(trainer: int) -> None:
    while os.getppid() == trainer:
        service = _InOurGroup.service
        if service and service.poll() is not None and _InOurGroup.service is service:
            break
        time.sleep(_WATCH_INTERVAL)
    _die()


def _die() -> NoReturn:
    os.killpg(os.getpid(), signal.SIGKILL)
    raise SystemExit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
