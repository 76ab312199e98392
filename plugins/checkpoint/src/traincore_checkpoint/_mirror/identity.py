"""Whether a folder and a mirror are copies of one run, and which has seen more of it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from traincore import ConfigError
from traincore_checkpoint._manifest import Manifest

RUN_FILE = "run.json"


class ConflictError(ConfigError):
    """The mirror holds something that this run must not overwrite."""


@dataclass(frozen=True)
class Identity:
    ids: frozenset[str] = frozenset()
    attempts: Mapping[int, object] = field(default_factory=dict)
    """By number, what tells an attempt from another machine's attempt of the same number."""
    progress: tuple[int, bool] = (0, False)
    """The last attempt's number, and whether it has ended."""


def identify(run_file: bytes | None, manifests: Iterable[Manifest], place: object) -> Identity:
    ids = frozenset(manifest.run_id for manifest in manifests)
    if run_file is None:
        return Identity(ids)
    try:
        run = json.loads(run_file)
        attempts = {int(attempt["number"]): attempt for attempt in run["attempts"]}
        return Identity(
            ids | {str(run["id"])},
            {number: (a["start"], a["host"], a["pid"]) for number, a in attempts.items()},
            max(((number, bool(a["end"])) for number, a in attempts.items()), default=(0, False)),
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ConflictError(
            f"{place}/{RUN_FILE} cannot be read ({error!r}). Restore it, or move it away: "
            "the next start writes a new one and resumes from the checkpoints."
        ) from None


def check_same_run(ours: Identity, theirs: Identity, url: str, folder: object) -> None:
    if len(ours.ids | theirs.ids) > 1:
        others = ", ".join(sorted(theirs.ids - ours.ids))
        raise ConflictError(
            f"The mirror {url} holds another run ({others}) than {folder}. Give this run a mirror "
            "of its own, or use an empty folder to go on with that one."
        )
    for number, attempt in theirs.attempts.items():
        if ours.attempts.get(number, attempt) != attempt:
            raise ConflictError(
                f"The run went on separately in {folder} and in the mirror {url}, from attempt "
                f"{number}. Move the folder away to go on from the mirror, or name a new mirror "
                "to go on from the folder."
            )
