"""What happens between steps: saving, stopping, and hearing from the background."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from traincore._loop.requests import Requests
from traincore._plugins.hooks import Hooks
from traincore._ranks.base import SingleProcess
from traincore._ranks.group import ProcessGroup
from traincore._signals import SignalHandler
from traincore._types.position import Position
from traincore._utils.messages import warn

if TYPE_CHECKING:
    from traincore._checkpointing.saver import Saver
    from traincore._run.run import Run


@dataclass
class Boundaries:
    run: Run
    hooks: Hooks
    position: Position
    requests: Requests
    signals: SignalHandler
    saver: Saver
    ranks: SingleProcess
    raise_background_errors: Callable[[], None]

    def __post_init__(self) -> None:
        self.halted = False
        """No more steps are to run."""
        self._last_step = math.inf if self.run.max_steps is None else self.run.max_steps
        self.always_from = self._last_step if self.ranks.size == 1 else 0
        """From this step on, a boundary has work even if nothing was requested."""
        self.is_leaving_together = False
        """A signal is ending every rank at the same boundary."""
        self._steps_dealt_with = 0  # saved, or deliberately not
        self._is_stop_agreed = self._is_signal_agreed = False

    @property
    def stopping(self) -> bool:
        asked = self._is_stop_agreed or (self.ranks.size == 1 and self._wants_to_stop())
        return asked or self.position.step >= self._last_step

    def cross(self, *, ends_epoch: bool, is_last: bool = False) -> None:
        """Act on all requests. Every hook of this boundary has run."""
        requests = self.requests
        requests.due = False
        self.raise_background_errors()
        self.saver.collect()
        if ends_epoch or self._is_time_to_decide():
            with self.signals.shielded():
                self._agree()
                if self.saver.has_store and (self.stopping or is_last or requests.checkpoint):
                    self._save(ends_epoch)
            requests.checkpoint = requests.on_all_ranks = False
            self._stop_if_agreed()
        requests.no_save = requests.no_save and requests.stop is not None

    def stop_if_asked(self) -> None:
        """Stop here, where there is nothing new to save."""
        self._agree()
        self._stop_if_agreed()

    def warn_of_unsaved_steps(self) -> None:
        unsaved = self.position.steps_begun - self._steps_dealt_with
        if unsaved and self.saver.has_store and not self.requests.no_save:
            warn(
                f"the last {unsaved} step(s) are in no checkpoint, because `break` is no boundary. "
                "To end the loops and save, use max_steps or run.request_stop()."
            )

    def _is_time_to_decide(self) -> bool:
        """The same on every rank. Ranks that have just met anyway decide at once."""
        ranks, requests = self.ranks, self.requests
        if not isinstance(ranks, ProcessGroup):
            return True
        was_asked = ranks.vote(requests.checkpoint or self._wants_to_stop())
        return was_asked or ranks.has_met or requests.on_all_ranks or self.stopping

    def _save(self, ends_epoch: bool) -> None:
        self._steps_dealt_with = self.position.steps_begun
        if not self.requests.no_save:
            self.hooks.on_checkpoint_start(run=self.run)
            self._agree()
        if not self.requests.no_save:
            self.saver.save(ends_epoch=ends_epoch)
            self._agree()  # a stop that came meanwhile needs no other save

    def _agree(self) -> None:
        """Make every rank's requests everyone's."""
        requests = self.requests
        own = requests.checkpoint, requests.no_save, requests.stop, self.signals.received
        checkpoints, refusals, stops, signals = zip(
            *self.ranks.exchange("a boundary", own), strict=True
        )
        requests.checkpoint, requests.no_save = any(checkpoints), any(refusals)
        stop = next((reason for reason in stops if reason is not None), None)
        requests.stop = requests.stop if stop is None else stop
        self._is_signal_agreed = any(signals)
        self._is_stop_agreed = stop is not None or any(signals)
        if isinstance(self.ranks, ProcessGroup):
            self.ranks.has_met = False

    def _wants_to_stop(self) -> bool:
        return self.requests.stop is not None or self.signals.received is not None

    def _stop_if_agreed(self) -> None:
        self.halted = self._is_stop_agreed or self.position.step >= self._last_step
        if self._is_signal_agreed and self.signals.raised is None:
            self.is_leaving_together = True
            raise self.signals.exception()
