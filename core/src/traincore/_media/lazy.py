"""Work that is put off until a sink asks, and done once however many ask."""

from collections.abc import Callable
from threading import Lock
from typing import Generic, TypeVar

T = TypeVar("T")


class Lazy(Generic[T]):
    """Lets go of the function once it has run, and with it of the data that it holds."""

    _result: T

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute: Callable[[], T] | None = compute
        self._lock = Lock()

    def __call__(self) -> T:
        with self._lock:
            if self._compute is not None:
                self._result = self._compute()
                self._compute = None
            return self._result
