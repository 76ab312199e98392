"""What happens between steps: saving, stopping, and hearing from the background."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from traincore._loop.position import Position
from traincore._loop.requests import Requests
from traincore._plugins.hooks import Hooks
from traincore._signals import Signals

if TYPE_CHECKING:
    from traincore._run import Run
    from traincore._saver import Saver


class Boundaries:
    def __init__(
        self,
        run: Run,
        hooks: Hooks,
        position: Position,
        requests: Requests,
        signals: Signals,
        saver: Saver,
        raise_background_errors: Callable[[], None],
    ) -> None:
        self.halted = False
        """No more steps are to run."""
        self.last_step = math.inf if run.max_steps is None else run.max_steps
        self._run = run
        self._hooks = hooks
        self._position = position
        self._requests = requests
        self._signals = signals
        self._saver = saver
        self._raise_background_errors = raise_background_errors

    @property
    def stopping(self) -> bool:
        asked = self._requests.stop is not None or self._signals.received is not None
        return asked or self._position.step >= self.last_step

    def cross(self, *, ends_epoch: bool, is_last: bool = False) -> None:
        """Act on all requests. Every hook of this boundary has run."""
        requests = self._requests
        requests.due = False
        with self._signals.shielded():
            self._raise_background_errors()
            self._saver.collect()
            stopping = self.stopping
            if self._saver.has_store and (stopping or is_last or requests.checkpoint):
                if not requests.no_save:
                    self._hooks.on_checkpoint_start(run=self._run)
                if not requests.no_save:
                    self._saver.save(ends_epoch=ends_epoch)
                stopping = self.stopping  # what came meanwhile needs no other save
            requests.checkpoint = requests.no_save = False
        if stopping:
            self.stop_if_asked()

    def stop_if_asked(self) -> None:
        """Stop here, where there is nothing new to save."""
        self.halted = self.halted or self.stopping
        if self._signals.received is not None and self._signals.raised is None:
            raise self._signals.exception()
