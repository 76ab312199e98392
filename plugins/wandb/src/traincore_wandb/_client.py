"""The SDK calls that write to a W&B run, whether the plugin or the user opened it."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from traincore_wandb._artifact import StagedArtifact
from traincore_wandb._offline import last_offline_position
from traincore_wandb._rows import EPOCH, STEP, EncodedMedia, WandbRow
from traincore_wandb._sync_state import POSITION_KEYS, RECORD, SyncPosition

_SAMPLES = 10_000


class WandbRunClient:
    """Logs rows, the summary and an artifact to one `wandb.Run`."""

    def __init__(self, run: wandb.Run) -> None:
        self.notices: list[str] = []
        """Warnings for the user, which wait here until the sink takes them."""
        self._run = run
        self._phases: set[str] = set()
        self._last_number = 0

    def prepare(self) -> tuple[str, str, SyncPosition]:
        """Return the run's id, its mode, and the position of the last row that W&B has stored."""
        run = self._run
        for key in (STEP, *POSITION_KEYS):
            run.define_metric(key, hidden=True)
        run.define_metric(EPOCH, step_metric=STEP)
        mode = "disabled" if run.disabled else "offline" if run.offline else "online"
        return run.id, mode, self._stored_position()

    def log(self, rows: Sequence[WandbRow]) -> None:
        for row in rows:
            if row.number <= self._last_number:  # logged before its batch failed halfway
                continue
            if row.phase not in self._phases:
                # Plot over our step, which a resume takes back. W&B's own step can only grow.
                prefix = f"{row.phase}/".partition("*")[0]
                self._run.define_metric(f"{prefix}*", step_metric=STEP)
                self._phases.add(row.phase)
            for key, media in row.media.items():
                self._log_media(key, media)
            self._run.log(row.scalars)
            self._last_number = row.number

    def write_summary(self, summary: Mapping[str, Any], staged: StagedArtifact | None) -> None:
        self._run.summary.update(dict(summary))
        if staged:
            artifact = wandb.Artifact(
                f"checkpoint-{self._run.id}", "model", metadata=staged.metadata
            )
            artifact.add_dir(str(staged.folder), policy="immutable", skip_cache=True)
            self._run.log_artifact(artifact, aliases=[staged.alias, "latest"])

    def finish(self, exit_code: int, preempted: bool) -> None:
        if preempted:
            self._run.mark_preempting()
        self._run.finish(exit_code)

    def take_notices(self) -> list[str]:
        taken = self.notices[:]
        del self.notices[: len(taken)]  # other threads append
        return taken

    def _stored_position(self) -> SyncPosition:
        run = self._run
        if run.disabled:
            return SyncPosition()
        if run.resumed:
            # Ask for the rows: the SDK can upload the summary before them.
            api = wandb.Api({"base_url": run.settings.base_url}, api_key=run.settings.api_key)
            stored = api.run(f"{run.entity}/{run.project}/{run.id}")
            rows = stored.history(keys=list(POSITION_KEYS), samples=_SAMPLES, pandas=False)
            return max(map(SyncPosition.from_row, rows), default=SyncPosition())
        if RECORD in (summary := dict(run.summary)):  # the user's run, which an earlier Run used
            return SyncPosition.from_row(summary)
        return (
            last_offline_position(Path(run.settings.wandb_dir), run.id)
            if run.offline
            else SyncPosition()
        )

    def _log_media(self, key: str, media: EncodedMedia) -> None:
        with tempfile.TemporaryDirectory() as folder:
            try:
                self._run.log({key: _to_wandb(media, Path(folder))}, commit=False)
            except (ValueError, TypeError) as error:  # trying again would not help
                self.notices.append(f"The {media.kind} {key!r} was left out: {error}")


def _to_wandb(media: EncodedMedia, folder: Path) -> object:
    """The SDK's object for a media value. Any file that it needs is written to `folder`."""
    match media.kind:
        case "image":
            (file := folder / "image.png").write_bytes(media.content)
            return wandb.Image(file, caption=media.caption)
        case "audio":
            (file := folder / "audio.wav").write_bytes(media.content)
            return wandb.Audio(file, caption=media.caption)
        case "table":
            columns, rows = media.content
            return wandb.Table(columns=columns, data=rows, allow_mixed_types=True)
        case "histogram":
            return wandb.Histogram(np_histogram=media.content)
    return wandb.Html(media.content, inject=False, data_is_not_path=True)
