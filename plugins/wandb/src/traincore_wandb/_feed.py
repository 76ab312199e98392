"""Keeping one W&B run up to date, through kills, outages and the client's death."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import traincore
from traincore_wandb._artifact import Upload
from traincore_wandb._marks import Ledger, Mark
from traincore_wandb._process import ClientGoneError, ClientProcess
from traincore_wandb._rows import make_row

_BATCH_ROWS = 1024
_MAX_WARNINGS = 5
_FAILED, _KILLED = 1, 255  # the exit codes that W&B reads so
# Short at first, so that an outage is soon reported. Then as patient as W&B's own default.
_INIT_TIMEOUTS = (10, 30, 90)


class _Adopted:
    """A run that the user opened, behind the calls of a `ClientProcess`."""

    def __init__(self, run: Any) -> None:
        from traincore_wandb._client import Client

        self._client = Client(run)

    def call(self, method: str, *arguments: object) -> Any:
        return getattr(self._client, method)(*arguments)

    def kill(self) -> None:
        """It is the user's to end."""


class Feed:
    def __init__(
        self,
        info: traincore.SinkInfo,
        select: Callable[[traincore.Record], Mapping[str, Any]],
        settings: Mapping[str, Any],
        users_run: Any,
    ) -> None:
        self.info = info
        self.folder = info.run_folder.absolute() / "wandb"
        self.mode = "online"
        self._select, self._settings, self._users_run = select, settings, users_run
        self._ledger = Ledger(info.folder)
        self._client: ClientProcess | _Adopted | None = None
        self._init_timeouts = iter(_INIT_TIMEOUTS)
        self._warned: set[str] = set()
        self._taken = info.cut  # the last record that the core counts as delivered
        self._held = 0  # the last that W&B or the live client has

    def open(self) -> int:
        """Return the number of the last record that W&B has."""
        self._connect()
        self._taken = self._held
        return self._held

    def write(self, records: Sequence[traincore.Record]) -> None:
        self._when_caught_up(lambda: self._send(records))
        self._taken = self._held

    def check(self) -> None:
        self._when_caught_up(self._pass_on_notices)

    def close(self, outcome: traincore.Outcome, upload: Upload | None) -> None:
        try:
            self._when_caught_up(lambda: self._finish(outcome, upload))
            if self.mode != "disabled":  # which has kept nothing
                self._ledger.note_finish(Mark(self.info.attempt, self._held))
        finally:
            self._disconnect()

    def _when_caught_up(self, action: Callable[[], None], *, again: bool = True) -> None:
        """Act once the client has all that was delivered. One that died is replaced first."""
        try:
            if self._client is None:
                self._connect()
            if self._held < self._taken:
                self._send(self.info.history(self._held, self._taken))
                self._held = self._taken
            action()
        except ClientGoneError:
            self._disconnect()
            if not again:
                raise
            self._when_caught_up(action, again=False)

    def _connect(self) -> None:
        """Get a client, and find out how much of the history its run has."""
        info, ledger = self.info, self._ledger
        try:
            if self._users_run is None:
                self._start_own_run()
            else:
                self._users_run.config.setdefaults(dict(info.hparams))
                self._client = _Adopted(self._users_run)
            run_id, self.mode, mark = self._call("prepare")
            ledger.note_start(run_id, info.attempt, info.delivered)
        except BaseException:
            self._disconnect()
            raise
        mark = max(mark, ledger.finished) if self.mode == "offline" else mark
        self._held = min(ledger.still_valid(mark), self._taken)

    def _start_own_run(self) -> None:
        info = self.info
        defaults = {
            "WANDB_RUN_ID": self._ledger.run_id or info.run_id,
            "WANDB_NAME": info.name,
            "WANDB_PROGRAM": str(Path(sys.argv[0]).absolute()),
            "WANDB_SAVE_CODE": "false",  # a script may hold secrets, so only if asked for here
            "WANDB_INIT_TIMEOUT": str(next(self._init_timeouts, _INIT_TIMEOUTS[-1])),
        }
        self._client = ClientProcess(self.folder, defaults, info.time_left)
        ours = {"root_dir": str(self.folder.parent), "use_dot_wandb": False}
        self._call(
            "start", {**self._settings, **ours, "x_stats_pid": os.getpid()}, {**info.hparams}
        )

    def _disconnect(self) -> None:
        if self._client:
            self._client.kill()
        self._client = None

    def _call(self, method: str, *arguments: object) -> Any:
        assert self._client is not None
        return self._client.call(method, *arguments)

    def _send(self, records: Iterable[traincore.Record]) -> None:
        unsent = (record for record in records if record.number > self._held)
        while batch := list(islice(unsent, _BATCH_ROWS)):
            shown = ((record, self._select(record)) for record in batch)
            rows = [
                make_row(record, values, self.info.attempt) for record, values in shown if values
            ]
            self._call("log", rows)
            self._held = batch[-1].number

    def _finish(self, outcome: traincore.Outcome, upload: Upload | None) -> None:
        by_hand = outcome == "interrupted" and _is_ctrl_c(outcome.reason or "")
        preempted = outcome == "interrupted" and not by_hand
        status = "preempted" if preempted else str(outcome)
        self._call("conclude", {"traincore_status": status}, upload)
        if self._users_run is None:
            exit_code = _KILLED if by_hand else _FAILED if preempted or outcome == "failed" else 0
            self._call("finish", exit_code, preempted)
            self._call("leave")
        self._pass_on_notices()

    def _pass_on_notices(self) -> None:
        for notice in self._call("take_notices"):
            topic = "outage" if "retry" in notice else notice
            if topic not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(topic)
                traincore.warn(f"sink 'wandb': {notice[:500]}")


def _is_ctrl_c(reason: str) -> bool:
    return reason.startswith(("SIGINT", "KeyboardInterrupt"))
