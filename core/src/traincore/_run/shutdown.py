"""Collecting the errors of an attempt's end, and deciding how it ended."""

import signal
import traceback
from collections.abc import Callable

from traincore._signals import SignalHandler
from traincore._types.errors import RankError, TraincoreError
from traincore._utils.messages import describe, redact, warn

# What code raises when it finds a total, a list or a variable that no batch has filled.
_EMPTY_PASS_ERRORS = NameError, ArithmeticError, LookupError, ValueError, TypeError, AttributeError


class Shutdown:
    """Lets every part close though others raise, and keeps the first failure."""

    def __init__(self, error: BaseException | None, signals: SignalHandler) -> None:
        self._signals = signals
        self._users_error = error
        self.error = None if self._is_no_failure(error) else error
        """The first failure: the user's exception, or else one from closing."""

    def call(self, close: Callable[[], object]) -> None:
        """Keep the call's error if it is the first failure, and otherwise warn of it."""
        try:
            close()
        except BaseException as error:
            if self.error is None and not self._is_no_failure(error):
                self.error = error
            elif error is not self.error and error is not self._signals.raised:
                warn(f"while closing the run: {describe(error)}")

    def blame_rank(self, cause: str) -> None:
        """Another rank has gone. A collective's own error says only that a connection closed."""
        if isinstance(self.error, RuntimeError | RankError) and self._signals.received is not None:
            self.error = None
        elif self.error is not None and not isinstance(self.error, RankError):
            self.error.add_note(f"traincore: {cause}")

    def blame_empty_pass(self) -> bool:
        """Add a note to the failure if a pass with no batch could have caused it, and say if so."""
        error = self.error
        # torch raises RuntimeError for an empty list of tensors, but also when memory runs out.
        is_torchs = isinstance(error, RuntimeError) and "non-empty" in str(error)
        is_likely = is_torchs or isinstance(error, _EMPTY_PASS_ERRORS)
        if error is None or not is_likely or isinstance(error, TraincoreError):
            return False
        error.add_note(
            "traincore: this run has just resumed, and a pass whose batches are all done "
            "yields none. After a pass, read run.metrics, or totals in a dict in state. "
            "If the script is not changed, its next start resumes from an earlier checkpoint."
        )
        return True

    def status(self, stop: str | None) -> tuple[str, str | None, str | None]:
        """The outcome's status, reason and traceback."""
        status, reason, trace = "completed", None, None
        if self.error is not None:
            status, reason = "failed", describe(self.error)
            trace = redact("".join(traceback.format_exception(self.error)))
        elif self._signals.received is not None:
            status, reason = "interrupted", signal.Signals(self._signals.received).name
        elif isinstance(self._users_error, KeyboardInterrupt):
            status, reason = "interrupted", "KeyboardInterrupt"
        elif stop is not None or isinstance(self._users_error, SystemExit):
            status, reason = "stopped", "sys.exit" if stop is None else redact(stop)
        return status, reason, trace

    def to_raise(self) -> BaseException | None:
        """What `__exit__` raises in place of the user's exception, or of none."""
        if self.error is not None:
            return None if self.error is self._users_error else self.error
        if self._signals.received is not None and self._signals.raised is None:
            return self._signals.exception()
        if self._signals.hurried and self._users_error is not self._signals.raised:
            return self._signals.raised
        return None

    def _is_no_failure(self, error: BaseException | None) -> bool:
        if error is None or error is self._signals.raised or isinstance(error, KeyboardInterrupt):
            return True
        if isinstance(error, RuntimeError) and "DataLoader worker" in str(error):
            return self._signals.received is not None  # in a loader that the run never saw
        return isinstance(error, SystemExit) and not error.code
