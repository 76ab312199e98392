"""One start of a run: putting its parts together, and taking them apart again."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from traincore import _snapshots as snapshots
from traincore._checkpoints import Checkpoint, Snapshot
from traincore._data.feeder import Feeder
from traincore._ending import Ending
from traincore._events import Alert, CheckpointSaved, Outcome
from traincore._ledger import Ledger
from traincore._loop.approach import Approach
from traincore._loop.boundaries import Boundaries
from traincore._loop.loop import Loop
from traincore._loop.position import Position, ProgressWatch
from traincore._loop.recorder import Recorder
from traincore._loop.requests import Requests
from traincore._loop.route import Route
from traincore._messages import describe, redact
from traincore._origin import Origin
from traincore._plugins.hooks import Hooks
from traincore._plugins.plugin import Plugin
from traincore._ranks.ranks import END, Ranks
from traincore._ranks.team import Team
from traincore._restoring import restore
from traincore._saver import Saver
from traincore._settings import Settings
from traincore._signals import Signals
from traincore._state.keeper import Keeper

if TYPE_CHECKING:
    from traincore._run import Run


class Attempt:
    loop: Loop
    saver: Saver
    run_id: str

    def __init__(self, run: Run, settings: Settings, keeper: Keeper) -> None:
        self.position = Position()
        self.requests = Requests()
        self.keeper = keeper
        self.origin: Origin | None = None
        self.outcome: Outcome | None = None
        self.store = Hooks([settings.store]) if settings.store else None
        self._controls = [plugin for plugin in settings.plugins if plugin.is_in("control")]
        self._hooks = Hooks(self._controls)
        self._started: list[Hooks] | None = None
        self._run = run
        self._settings = settings
        self._signals = Signals(settings.grace, self.requests.attend)
        self._team = Team()
        self._ledger: Ledger | None = None
        self._held = ExitStack()

    def open(self) -> None:
        """Everything that can be refused is, before anything on disk changes."""
        if self._run.world_size > 1:
            self._team = Ranks(self.position, self._signals, self._settings.rank_timeout)
        try:
            self._open(self._team)
        except BaseException as error:
            with self._held:
                self._team.leave(describe(error))
            raise

    def start_plugins(self) -> None:
        self._started = []
        for plugin in list(self._controls):
            self._start(plugin)

    def add_control(self, plugin: Plugin) -> None:
        self._controls.append(plugin)
        self._hooks.add(plugin)
        self._start(plugin)

    def alert(self, text: str) -> None:
        if self._ledger is None:
            self._team.post("alert", redact(text))
        else:
            self._ledger.scribe.announce(Alert(text=redact(text), **self._here()), at_once=True)

    def close(self, error: BaseException | None) -> None:
        signals, ending = self._signals, Ending(error, self._signals)
        outcome = partial(self._outcome, ending)
        with self._held, signals.shielded():
            is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
            if is_clean:
                ending.attempt(self.loop.finish)
            elif self.origin is not None and not self.position.steps_begun:
                ending.explain_empty_pass()
            self.loop.release()
            is_together = is_clean or self.loop.boundaries.is_leaving_together
            if not is_together:
                self._leave_team(ending)  # first, for the others may wait in a collective
            if not signals.hurried and (is_together or self._ledger):
                ending.attempt(self.saver.finish)
            for hooks in self._started or ():
                ending.attempt(partial(hooks.on_run_end, run=self._run, outcome=outcome()))
            if is_together:
                if ending.error is None:
                    ending.attempt(partial(self._team.exchange, END, None))
                self._leave_team(ending)
            if self._ledger is not None:
                timeout = 0 if signals.hurried else self._settings.close_timeout
                self._ledger.close(ending, outcome, timeout)
            self.outcome = outcome()
            if self._ledger is not None:
                ending.attempt(self._ledger.raise_errors)
        if (replacement := ending.to_raise()) is not None:
            raise replacement

    def _open(self, team: Team) -> None:
        settings, position = self._settings, self.position
        if team.rank == 0:
            self._ledger = Ledger(settings, self.store, self._held)
        ledger = self._ledger
        earlier = ledger.earlier if ledger else None
        self.origin = restore(settings, self.store, self.keeper, team, earlier)
        if self.origin is not None:
            position.step, position.epoch = self.origin.snapshot.step, self.origin.snapshot.epoch
        if self.store is not None:
            trial = snapshots.trial_snapshot(self.keeper, position, settings.hparams)
            snapshots.check_shards(trial, settings, team)
            self.store.check_snapshot(snapshot=trial)
        team.exchange("the start of the run", None)
        self._signals.install()
        self._held.callback(self._signals.uninstall)
        if ledger is not None:
            ledger.open(self.origin, team.size, ProgressWatch(position), self.requests.attend)
            team.connect(ledger.scribe.write, ledger.scribe.announce)
            team.listen("alert", lambda rank, text: self.alert(f"rank {rank}: {text}"))
        self._assemble_loop(team)
        self.run_id = team.lead(
            "the start of the run", lambda: ledger.register.run_id if ledger else ""
        )

    def _assemble_loop(self, team: Team) -> None:
        run, origin, requests, keeper = self._run, self.origin, self.requests, self.keeper
        hooks, position, signals = self._hooks, self.position, self._signals
        self.saver = Saver(
            self.store,
            self._settings.folder,
            team,
            newest=origin.checkpoint if origin else None,
            take_snapshot=self._take_snapshot,
            on_commit=self._announce_commit,
            on_done=requests.attend,
            on_collected=lambda saved: hooks.on_checkpoint_saved(run=run, checkpoint=saved),
        )
        recorder = Recorder(position, team)
        approach = Approach(origin.snapshot, keeper, recorder, requests) if origin else None
        feeder = Feeder(
            keeper,
            signals,
            approach.saved["loaders"] if approach else None,
            is_saved=bool(self.store),
        )
        if origin is not None:
            feeder.note_ranks(snapshots.saved_ranks(origin.snapshot), team.size)
        boundaries = Boundaries(
            run, hooks, position, requests, signals, self.saver, team, self._raise_errors
        )
        route = Route(position, keeper, approach, boundaries.stop_if_asked)
        self.loop = Loop(
            run, hooks, position, requests, recorder, keeper, feeder, boundaries, route, team
        )

    def _start(self, plugin: Plugin) -> None:
        if self._started is not None:
            hooks = Hooks([plugin])
            hooks.on_run_start(run=self._run)
            self._started.append(hooks)

    def _take_snapshot(self, ends_epoch: bool) -> Snapshot:
        snapshot = snapshots.take_snapshot(self.loop, self._team, ends_epoch=ends_epoch)
        if (ledger := self._ledger) is None:
            return snapshot
        history = {"attempt": ledger.register.attempt, "last_record": ledger.scribe.last_number}
        internal = {**snapshot.internal, **history}
        return replace(snapshot, internal=internal, wait_for_history=ledger.scribe.sync().result)

    def _announce_commit(self, checkpoint: Checkpoint) -> None:
        assert self._ledger is not None
        event = CheckpointSaved(checkpoint=checkpoint, **self._here())
        self._ledger.scribe.announce(event, at_once=True)

    def _raise_errors(self) -> None:
        self._team.raise_error()
        if self._ledger is not None:
            self._ledger.raise_errors()

    def _leave_team(self, ending: Ending) -> None:
        if cause := self._team.ending():
            ending.explain(cause)
        with suppress(RuntimeError):
            self._team.leave(None if ending.error is None else describe(ending.error))

    def _outcome(self, ending: Ending) -> Outcome:
        return ending.outcome(self.position, self.requests.stop, self.saver)

    def _here(self) -> dict[str, Any]:
        return {"step": self.position.step, "epoch": self.position.epoch, "time": time.time()}
