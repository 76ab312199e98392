"""Running functions on other threads.

The threads are daemons, unlike an executor's, so that a second Ctrl-C does not wait for them.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Queue
from typing import TypeVar

T = TypeVar("T")
_Tasks = Queue[Callable[[], None] | None]


def start_thread(work: Callable[[], T], name: str) -> tuple[threading.Thread, Future[T]]:
    """Start `work` on a thread of its own, and return that and a future of the result."""
    done: Future[T] = Future()
    thread = threading.Thread(target=_complete, args=(done, work), name=name, daemon=True)
    thread.start()
    return thread, done


class Worker:
    """One thread for a series of functions. Starting one for each is a tenth of a small save."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._queue: _Tasks | None = None
        self._thread: threading.Thread

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if self._queue is None:
            self._thread, _ = start_thread(partial(_serve, queue := _Tasks()), self._name)
            self._queue = queue
        done: Future[T] = Future()
        self._queue.put(partial(_complete, done, work))
        return done

    def wait(self) -> None:
        """Wait for all that was submitted, and for the callbacks of its futures."""
        if self._queue is not None:
            self._queue.join()

    def close(self) -> None:
        """End the thread. If it still has work, it ends after that, and this does not wait."""
        queue, self._queue = self._queue, None
        if queue is not None:
            is_idle = not queue.unfinished_tasks
            queue.put(None)
            if is_idle:
                self._thread.join()


def _serve(queue: _Tasks) -> None:
    while (work := queue.get()) is not None:
        work()
        del work  # it refers to a snapshot's tensors
        queue.task_done()


def _complete(done: Future[T], work: Callable[[], T]) -> None:
    try:
        result = work()
    except BaseException as error:
        done.set_exception(error)
    else:
        done.set_result(result)
