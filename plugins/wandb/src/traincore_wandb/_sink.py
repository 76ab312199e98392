"""The sink's options and hooks."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, Literal

import traincore
from traincore import ClientError, hookimpl, option
from traincore_wandb._artifact import StagedArtifact, stage
from traincore_wandb._process import start_sdk_process
from traincore_wandb._sync import WandbRunSync

_CHECK_TIMEOUT = 120.0


@dataclass(kw_only=True)
class Wandb(traincore.Dashboard):
    """Sends scalars, media and checkpoints to Weights & Biases."""

    project: str | None = option(None, help="The W&B project.")
    entity: str | None = option(None, help="The user or team that owns the project.")
    name: str | None = option(None, help="The name shown in W&B. By default, the run's.")
    group: str | None = option(None, help="A group of runs that belong together.")
    tags: Sequence[str] = option((), help="Labels for the run.")
    notes: str | None = option(None, help="A description of the run.")
    mode: Literal["online", "offline", "disabled"] | None = option(
        None,
        help="Upload, write to disk for `wandb sync`, or do nothing. By default, as W&B is set.",
    )
    artifact: Literal["best", "last"] | None = option(
        None, help="The checkpoint to upload when the run ends."
    )

    def __post_init__(self) -> None:
        self._users_run: Any = None
        self._sync: WandbRunSync | None = None

    def validate(self) -> None:
        self._sync = None
        self._users_run = getattr(sys.modules.get("wandb"), "run", None)
        if self._users_run is None and (problem := self._ask_the_sdk()):
            raise traincore.ConfigError(traincore.redact(f"Plugin 'wandb': {problem.rstrip('.')}."))

    @hookimpl
    def open_sink(self, info: traincore.SinkInfo) -> int:
        self._info = info
        if self._sync is None or self._sync.info != info:
            self._sync = WandbRunSync(info, self.select, self._settings(), self._users_run)
        return self._sync.open()

    @hookimpl
    def write_records(self, records: Sequence[traincore.Record]) -> None:
        assert self._sync
        self._sync.write(records)

    @hookimpl
    def flush_sink(self) -> None:
        assert self._sync
        self._sync.check()

    @hookimpl
    def close_sink(self, outcome: traincore.Outcome) -> None:
        assert self._sync
        upload = None
        try:
            upload = self._stage(outcome, self._sync.folder)
        except OSError as error:
            traincore.warn(f"sink 'wandb' cannot upload the {self.artifact} checkpoint: {error}.")
        try:
            self._sync.close(outcome, upload)
        except ClientError as error:
            raise ClientError(f"{error}. The next start will send what is missing") from None
        finally:
            if upload and self._users_run is None and self._sync.mode != "offline":
                shutil.rmtree(upload.folder, ignore_errors=True)

    def _settings(self) -> dict[str, Any]:
        """The options that are set, under W&B's names. `WANDB_*` variables supply the rest."""
        settings = {
            "project": self.project,
            "entity": self.entity,
            "run_name": self.name,
            "run_group": self.group,
            "run_tags": tuple(self.tags),
            "run_notes": self.notes and traincore.redact(self.notes),
            "mode": self.mode,
        }
        return {name: value for name, value in settings.items() if value}

    def _ask_the_sdk(self) -> str | None:
        """Return what is wrong with the settings. Only the SDK knows every source of a key."""
        problem: str | None = None
        deadline = monotonic() + _CHECK_TIMEOUT
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            client = start_sdk_process(Path(folder), {}, lambda: deadline - monotonic())
            # A client that fails is not a mistake in the options. `open_sink` will report it.
            with client, suppress(ClientError):
                problem = client.call("check", self._settings())
                client.call("teardown")
        return problem

    def _stage(self, outcome: traincore.Outcome, folder: Path) -> StagedArtifact | None:
        if not self.artifact or not outcome.checkpoint or outcome == "interrupted":
            return None  # an interrupted run has little time, and a later attempt will upload
        checkpoint = outcome.checkpoint if self.artifact == "last" else outcome.best
        if checkpoint is None:
            traincore.warn(
                "sink 'wandb' uploads no checkpoint, because none has a score. "
                "Set the checkpoint plugin's monitor."
            )
            return None
        return stage(checkpoint, folder / f"artifacts/attempt-{self._info.attempt}", self.artifact)
