"""Keeping one W&B run up to date, through kills, outages and the client's death."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import traincore
from traincore import ClientEndedError, ClientProcess
from traincore_wandb._artifact import StagedArtifact
from traincore_wandb._process import start_sdk_process
from traincore_wandb._rows import make_row
from traincore_wandb._sync_state import SyncPosition, SyncState

_BATCH_ROWS = 1024
_MAX_WARNINGS = 5
_FAILED, _KILLED = 1, 255  # W&B shows these exit codes as failed and killed
# Seconds for each try. The first is short, to report an outage soon. The last is W&B's default.
_INIT_TIMEOUTS = (10, 30, 90)


class _AdoptedRunClient:
    """Writes to a run that the user opened, in this process, with a `ClientProcess`'s methods."""

    def __init__(self, run: Any) -> None:
        from traincore_wandb._client import WandbRunClient

        self._client = WandbRunClient(run)

    def call(self, method: str, *arguments: object) -> Any:
        return getattr(self._client, method)(*arguments)

    def kill(self) -> None:
        """Do nothing: the user finishes this run."""


class WandbRunSync:
    """Sends the history to one W&B run, and sends again whatever a dead client lost."""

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
        self._state = SyncState(info.folder)
        self._client: ClientProcess | _AdoptedRunClient | None = None
        self._init_timeouts = iter(_INIT_TIMEOUTS)
        self._warned: set[str] = set()
        self._delivered = info.cut  # the last record that the core counts as delivered
        self._sent = 0  # the last record that W&B or the live client has

    def open(self) -> int:
        """Return the number of the last record that W&B has."""
        self._connect()
        self._delivered = self._sent
        return self._sent

    def write(self, records: Sequence[traincore.Record]) -> None:
        self._when_caught_up(lambda: self._send(records))
        self._delivered = self._sent

    def check(self) -> None:
        """Replace the client if it has died, and show its warnings."""
        self._when_caught_up(self._show_notices)

    def close(self, outcome: traincore.Outcome, artifact: StagedArtifact | None) -> None:
        try:
            self._when_caught_up(lambda: self._finish(outcome, artifact))
            if self.mode != "disabled":  # a disabled run has stored no rows
                self._state.record_finish(SyncPosition(self.info.attempt, self._sent))
        finally:
            self._disconnect()

    def _when_caught_up(self, action: Callable[[], None], *, retry: bool = True) -> None:
        """Replace a dead client, send it the delivered records that it lacks, then do `action`."""
        try:
            if self._client is None:
                self._connect()
            if self._sent < self._delivered:
                self._send(self.info.history(self._sent, self._delivered))
                self._sent = self._delivered
            action()
        except ClientEndedError:
            self._disconnect()
            if not retry:
                raise
            self._when_caught_up(action, retry=False)

    def _connect(self) -> None:
        """Get a client, and find out how much of the history its run has."""
        info, state = self.info, self._state
        try:
            if self._users_run is None:
                self._start_own_run()
            else:
                self._users_run.config.setdefaults(dict(info.hparams))
                self._client = _AdoptedRunClient(self._users_run)
            run_id, self.mode, position = self._call("prepare")
            state.record_start(run_id, info.attempt, info.delivered)
        except BaseException:
            self._disconnect()
            raise
        position = max(position, state.finished) if self.mode == "offline" else position
        self._sent = min(state.valid_records(position), self._delivered)

    def _start_own_run(self) -> None:
        info = self.info
        defaults = {
            "WANDB_RUN_ID": self._state.run_id or info.run_id,
            "WANDB_NAME": info.name,
            "WANDB_PROGRAM": str(Path(sys.argv[0]).absolute()),
            "WANDB_SAVE_CODE": "false",  # a script may hold secrets
            "WANDB_INIT_TIMEOUT": str(next(self._init_timeouts, _INIT_TIMEOUTS[-1])),
        }
        self._client = start_sdk_process(self.folder, defaults, info.time_left)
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
        unsent = (record for record in records if record.number > self._sent)
        while batch := list(islice(unsent, _BATCH_ROWS)):
            shown = ((record, self._select(record)) for record in batch)
            rows = [
                make_row(record, values, self.info.attempt) for record, values in shown if values
            ]
            self._call("log", rows)
            self._sent = batch[-1].number

    def _finish(self, outcome: traincore.Outcome, artifact: StagedArtifact | None) -> None:
        by_ctrl_c = outcome == "interrupted" and _is_ctrl_c(outcome.reason or "")
        preempted = outcome == "interrupted" and not by_ctrl_c
        status = "preempted" if preempted else str(outcome)
        self._call("write_summary", {"traincore_status": status}, artifact)
        if self._users_run is None:
            exit_code = _KILLED if by_ctrl_c else _FAILED if preempted or outcome == "failed" else 0
            self._call("finish", exit_code, preempted)
            self._call("teardown")
        self._show_notices()

    def _show_notices(self) -> None:
        for notice in self._call("take_notices"):
            topic = "outage" if "retry" in notice else notice
            if topic not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(topic)
                traincore.warn(f"sink 'wandb': {notice[:500]}")


def _is_ctrl_c(reason: str) -> bool:
    return reason.startswith(("SIGINT", "KeyboardInterrupt"))
