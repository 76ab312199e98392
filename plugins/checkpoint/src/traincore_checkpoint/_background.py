"""Running a function on a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start_thread(work: Callable[[], T], name: str) -> tuple[threading.Thread, Future[T]]:
    """Start `work`, and return its thread and a future of its result.

    The thread is a daemon, unlike an executor's, so that a second Ctrl-C does not wait for it.
    """
    done: Future[T] = Future()

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(result)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread, done
