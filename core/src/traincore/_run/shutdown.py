"""Deciding how an attempt ended, while closing everything whatever raises."""

import signal
import traceback
from collections.abc import Callable

from traincore._checkpointing.saver import Saver
from traincore._signals import SignalHandler
from traincore._types.errors import RankError
from traincore._types.events import Outcome
from traincore._types.position import Position
from traincore._utils.messages import describe, redact, warn


class Shutdown:
    def __init__(self, error: BaseException | None, signals: SignalHandler) -> None:
        self._signals = signals
        self._users_error = error
        self.error = None if self._is_no_failure(error) else error
        """The first failure: the user's exception, or else one from closing."""

    def attempt(self, close: Callable[[], object]) -> None:
        try:
            close()
        except BaseException as error:
            if self.error is None and not self._is_no_failure(error):
                self.error = error
            elif error is not self.error and error is not self._signals.raised:
                warn(f"while closing the run: {describe(error)}")

    def explain(self, cause: str) -> None:
        """Another rank has gone. A collective's own error says only that a connection closed."""
        if isinstance(self.error, RuntimeError | RankError) and self._signals.received is not None:
            self.error = None
        elif self.error is not None and not isinstance(self.error, RankError):
            self.error.add_note(f"traincore: {cause}")

    def explain_empty_pass(self) -> None:
        """The script failed after a resume and before any step."""
        if isinstance(self.error, NameError | ZeroDivisionError):
            self.error.add_note(
                "traincore: this run has just resumed, and a pass whose batches are all done "
                "yields none. After a pass, read run.metrics, or totals in a dict in state."
            )

    def outcome(self, position: Position, stop: str | None, saver: Saver) -> Outcome:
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
        return Outcome(
            status,
            step=position.step,
            epoch=position.epoch,
            reason=reason,
            traceback=trace,
            checkpoint=saver.newest,
            best=saver.best,
        )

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
