"""What happens between steps: saving, stopping, and reporting the results of background work."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

from traincore._checkpointing.saver import Saver
from traincore._checkpointing.snapshots import LoopState
from traincore._loop.outside_requests import OutsideRequests
from traincore._loop.requests import Requests
from traincore._plugins.control import BoundHooks
from traincore._ranks.base import SingleProcess
from traincore._ranks.group import ProcessGroup
from traincore._signals import SignalHandler
from traincore._types.checkpoints import Checkpoint
from traincore._types.position import Position
from traincore._utils.messages import warn


@dataclass(kw_only=True)
class Boundaries:
    """Acts on requests and signals at the end of a step or an epoch, alike on every rank."""

    hooks: BoundHooks
    position: Position
    requests: Requests
    signals: SignalHandler
    saver: Saver | None
    """None if the run has no store."""
    ranks: SingleProcess
    max_steps: int | None
    raise_background_errors: Callable[[], None]
    has_metric_objects: Callable[[], bool]
    outside: OutsideRequests | None
    """None on every rank but 0."""

    def __post_init__(self) -> None:
        self.halted = False
        """No more steps are to run."""
        self._last_step = math.inf if self.max_steps is None else self.max_steps
        self.check_from_step = self._last_step if self.ranks.size == 1 else 0
        """From this step on, a boundary has work even if nothing was requested."""
        self.is_leaving_together = False
        """A signal is ending every rank at the same boundary."""
        self.any_has_metric_objects = False
        """On any rank, at the last agreement. If not, a save needs no exchange to compute them."""
        self._commit: Future[Checkpoint] | None = None
        self._steps_at_last_save = 0  # a cancelled save counts too
        self._is_stop_agreed = self._is_signal_agreed = False

    @property
    def stopping(self) -> bool:
        asked = self._is_stop_agreed or (self.ranks.size == 1 and self._wants_to_stop())
        return asked or self.position.step >= self._last_step

    @property
    def unsaved_steps(self) -> int:
        return self.position.steps_begun - self._steps_at_last_save

    def cross(
        self, capture: Callable[[], LoopState], *, ends_epoch: bool, is_last: bool = False
    ) -> None:
        """Act on all requests, once every hook of this boundary has run."""
        requests = self.requests
        requests.due = False
        self.raise_background_errors()
        self._report_commit()
        if self.outside is not None:
            self.outside.apply(self.ranks.write)
        requests.no_save |= requests.saves_paused
        if ends_epoch or self._is_time_to_decide():
            with self.signals.shielded():
                self._agree()
                if self.saver is not None and (self.stopping or is_last or requests.checkpoint):
                    self._save(self.saver, capture)
            requests.checkpoint = requests.on_all_ranks = False
            self._stop_if_agreed()
        requests.no_save = requests.no_save and requests.stop is not None

    def stop_if_asked(self) -> None:
        """Honour a stop at a place where there is nothing new to save."""
        self._agree()
        self._stop_if_agreed()

    def let_commit_end(self) -> None:
        """Wait for the save that is under way, if any. It needs no rank's training thread."""
        if self._commit is not None:
            with self._counted_as_saving():
                self.ranks.wait_for(self._commit)

    def wait_for_commit(self) -> None:
        """Like `let_commit_end`, then tell the plugins of the checkpoint or raise its error."""
        self.let_commit_end()
        self._report_commit()

    def warn_of_unsaved_steps(self) -> None:
        unsaved = self.unsaved_steps
        if unsaved and self.saver is not None and not self.requests.no_save:
            warn(
                f"the last {unsaved} step(s) are in no checkpoint, because `break` is no boundary. "
                "To end the loops and save, use max_steps or run.request_stop()."
            )

    def _is_time_to_decide(self) -> bool:
        """Whether the ranks compare their requests at this step. All give the same answer.

        That costs an exchange, so they do it only after a request, or after another exchange.
        """
        ranks, requests = self.ranks, self.requests
        if not isinstance(ranks, ProcessGroup):
            return True
        was_asked = ranks.vote(requests.checkpoint or self._wants_to_stop())
        return was_asked or ranks.has_exchanged or requests.on_all_ranks or self.stopping

    def _save(self, saver: Saver, capture: Callable[[], LoopState]) -> None:
        self._steps_at_last_save = self.position.steps_begun
        if not self.requests.no_save:
            self.hooks.on_checkpoint_start()
            self._agree()
        if not self.requests.no_save:
            self.wait_for_commit()
            with self._counted_as_saving():
                self._commit = saver.save(capture())
            if self.outside is not None:
                self.outside.note_save(self._commit)
            self._commit.add_done_callback(lambda _: self.requests.mark_due())
            self._report_commit()
            self._agree()  # a stop that came during the save needs no other save

    @contextmanager
    def _counted_as_saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.position.save_seconds += time.monotonic() - began

    def _report_commit(self) -> None:
        if self._commit is not None and self._commit.done():
            commit, self._commit = self._commit, None
            self.hooks.on_checkpoint_saved(commit.result())

    def _agree(self) -> None:
        """Exchange requests between the ranks, so that each has all of them."""
        requests = self.requests
        own = requests.checkpoint, requests.no_save, requests.stop, self.signals.received
        checkpoints, refusals, stops, signals, metric_objects = zip(
            *self.ranks.exchange("a boundary", (*own, self.has_metric_objects())), strict=True
        )
        self.any_has_metric_objects = any(metric_objects)
        requests.checkpoint, requests.no_save = any(checkpoints), any(refusals)
        stop = next((reason for reason in stops if reason is not None), None)
        requests.stop = requests.stop if stop is None else stop
        self._is_signal_agreed = any(signals)
        self._is_stop_agreed = stop is not None or any(signals)
        if isinstance(self.ranks, ProcessGroup):
            self.ranks.has_exchanged = False

    def _wants_to_stop(self) -> bool:
        return self.requests.stop is not None or self.signals.received is not None

    def _stop_if_agreed(self) -> None:
        self.halted = self._is_stop_agreed or self.position.step >= self._last_step
        if self._is_signal_agreed and self.signals.raised is None:
            self.is_leaving_together = True
            raise self.signals.exception()
