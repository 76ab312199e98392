"""A value that is computed once, when the first sink asks for it."""

from collections.abc import Callable
from threading import Lock
from typing import Generic, TypeVar

T = TypeVar("T")


class Lazy(Generic[T]):
    """Caches a function's result, and then drops the function to free the data that it holds."""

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
