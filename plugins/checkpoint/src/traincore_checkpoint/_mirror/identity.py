"""Whether a folder and a mirror are copies of one run, and which of them is further along."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from traincore import ConfigError
from traincore_checkpoint._directory import last_restart_in
from traincore_checkpoint._manifest import Manifest
from traincore_checkpoint._rewinds import Rewinds, rewinds_in

RUN_FILE = "run.json"


class MirrorConflictError(ConfigError):
    """The mirror holds something that this run must not overwrite."""


@dataclass(frozen=True)
class RunIdentity:
    """What a `run.json` and the manifests beside it say about their run."""

    ids: frozenset[str] = frozenset()
    attempts: Mapping[int, object] = field(default_factory=dict)
    """Each attempt's start time, host and process id, and each rewind's entry, by number."""
    progress: tuple[int, bool] = (0, False)
    """The last attempt's or rewind's number, and whether it has ended."""
    last_restart: int = 0
    rewinds: Rewinds = field(default_factory=dict)


def identify(run_file: bytes | None, manifests: Iterable[Manifest], place: object) -> RunIdentity:
    ids = frozenset(manifest.run_id for manifest in manifests)
    if run_file is None:
        return RunIdentity(ids)
    try:
        run = json.loads(run_file)
        attempts = {int(attempt["number"]): attempt for attempt in run["attempts"]}
        rewinds = {int(rewind["number"]): rewind for rewind in run.get("rewinds", ())}
        ends = {number: bool(a["end"]) for number, a in attempts.items()}
        return RunIdentity(
            ids | {str(run["id"])},
            {number: (a["start"], a["host"], a["pid"]) for number, a in attempts.items()} | rewinds,
            max((ends | dict.fromkeys(rewinds, True)).items(), default=(0, False)),
            last_restart_in(run["attempts"]),
            rewinds_in(rewinds.values()),
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise MirrorConflictError(
            f"{place}/{RUN_FILE} cannot be read ({error!r}). Restore it, or move it away: "
            "the next start writes a new one and resumes from the checkpoints."
        ) from None


def check_same_run(ours: RunIdentity, theirs: RunIdentity, url: str, folder: object) -> None:
    if len(ours.ids | theirs.ids) > 1:
        others = ", ".join(sorted(theirs.ids - ours.ids))
        raise MirrorConflictError(
            f"The mirror {url} holds another run ({others}) than {folder}. Give this run a mirror "
            "of its own, or use an empty folder to go on with that one."
        )
    for number, attempt in theirs.attempts.items():
        if ours.attempts.get(number, attempt) != attempt:
            raise MirrorConflictError(
                f"The run went on separately in {folder} and in the mirror {url}, from attempt "
                f"{number}. Move the folder away to go on from the mirror, or name a new mirror "
                "to go on from the folder."
            )
