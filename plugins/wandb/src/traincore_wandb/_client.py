"""Everything that is asked of the W&B SDK, for a run of our own or one that the user opened."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from traincore_wandb._artifact import Upload
from traincore_wandb._marks import MARK_KEYS, RECORD, Mark
from traincore_wandb._offline import last_offline_mark
from traincore_wandb._rows import EPOCH, STEP, Medium, Row

_SAMPLES = 10_000


class Client:
    def __init__(self, run: wandb.Run) -> None:
        self.notices: list[str] = []
        self._run = run
        self._phases: set[str] = set()
        self._last_number = 0

    def prepare(self) -> tuple[str, str, Mark]:
        """Return the run's id, its mode, and the last mark that W&B has stored."""
        run = self._run
        for key in (STEP, *MARK_KEYS):
            run.define_metric(key, hidden=True)
        run.define_metric(EPOCH, step_metric=STEP)
        mode = "disabled" if run.disabled else "offline" if run.offline else "online"
        return run.id, mode, self._stored_mark()

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if row.number <= self._last_number:  # from a batch that failed halfway
                continue
            if row.phase not in self._phases:
                # W&B's own step must grow, and it drops rows that replay one. Ours may go back.
                prefix = f"{row.phase}/".partition("*")[0]
                self._run.define_metric(f"{prefix}*", step_metric=STEP)
                self._phases.add(row.phase)
            for key, medium in row.media.items():
                self._log_medium(key, medium)
            self._run.log(row.scalars)
            self._last_number = row.number

    def conclude(self, summary: Mapping[str, Any], upload: Upload | None) -> None:
        self._run.summary.update(dict(summary))
        if upload:
            artifact = wandb.Artifact(f"checkpoint-{self._run.id}", "model", metadata=upload.about)
            artifact.add_dir(str(upload.folder), policy="immutable", skip_cache=True)
            self._run.log_artifact(artifact, aliases=[upload.alias, "latest"])

    def finish(self, exit_code: int, preempted: bool) -> None:
        if preempted:
            self._run.mark_preempting()
        self._run.finish(exit_code)

    def take_notices(self) -> list[str]:
        taken = self.notices[:]
        del self.notices[: len(taken)]  # other threads append
        return taken

    def _stored_mark(self) -> Mark:
        run = self._run
        if run.disabled:
            return Mark()
        if run.resumed:
            # Not from the summary, which the client can upload ahead of the rows that it sums up.
            api = wandb.Api({"base_url": run.settings.base_url}, api_key=run.settings.api_key)
            stored = api.run(f"{run.entity}/{run.project}/{run.id}")
            rows = stored.history(keys=list(MARK_KEYS), samples=_SAMPLES, pandas=False)
            return max(map(Mark.of, rows), default=Mark())
        if RECORD in (summary := dict(run.summary)):  # adopted before, and open ever since
            return Mark.of(summary)
        return last_offline_mark(Path(run.settings.wandb_dir), run.id) if run.offline else Mark()

    def _log_medium(self, key: str, medium: Medium) -> None:
        with tempfile.TemporaryDirectory() as folder:
            try:
                self._run.log({key: _native(medium, Path(folder))}, commit=False)
            except (ValueError, TypeError) as error:  # trying again would not help
                self.notices.append(f"The {medium.kind} {key!r} was left out: {error}")


def _native(medium: Medium, folder: Path) -> object:
    match medium.kind:
        case "image":
            (file := folder / "image.png").write_bytes(medium.content)
            return wandb.Image(file, caption=medium.caption)
        case "audio":
            (file := folder / "audio.wav").write_bytes(medium.content)
            return wandb.Audio(file, caption=medium.caption)
        case "table":
            columns, rows = medium.content
            return wandb.Table(columns=columns, data=rows, allow_mixed_types=True)
        case "histogram":
            return wandb.Histogram(np_histogram=medium.content)
    return wandb.Html(medium.content, inject=False, data_is_not_path=True)
