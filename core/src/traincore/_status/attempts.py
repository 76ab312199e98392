"""`traincore.attempts`: what each start of a run did, and what it cost."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from traincore._folder.heartbeat import seconds_of, with_heartbeat
from traincore._folder.hparams import flatten_hparams
from traincore._folder.run_file import RUN_FILE, read_run
from traincore._types.errors import HistoryError

Entry = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class AttemptInfo:
    """One start of a run. A time is None if the attempt did not record it."""

    number: int
    """Counted from 1. A rewind takes a number too, and a fork counts on from its parent."""
    outcome: str
    """`running`, `killed`, or the `Outcome` with which it ended."""
    reason: str | None
    """The reason for a stop, the name of a signal, or an exception's type and message."""
    start: str | None
    """When it had restored its state, in UTC."""
    end: str | None
    """When it ended or, if it was killed or is running, when it was last seen."""
    from_step: int
    """The step from which it went on."""
    to_step: int
    """The last step that it finished. For one that was killed, that is known to within a second."""
    steps: int
    """How many steps it ran."""
    lost_steps: int
    """How many of those do not count, because of a rewind or a resume to an earlier step."""
    resume_check: str | None
    """`verified`, `differs` or `unchecked`, or None if it did not resume."""
    changes: dict[str, tuple[Any, Any]]
    """What differs from the attempt before, each with its old and new value. The names are
    `hparams.NAME`, `commit`, `versions.NAME` and `world_size`."""
    training_seconds: float | None
    """Its time from start to end, evaluations included, less `save_seconds`."""
    save_seconds: float | None
    """How long training waited for saves."""
    restore_seconds: float | None
    """How long it took to find, verify and restore its checkpoint."""
    between_seconds: float | None
    """The time since the attempt before ended: the queue, the imports and the script's set-up."""
    kept_seconds: float | None
    """The share of `training_seconds` that went into steps which were not lost."""


def attempts(path: str | os.PathLike[str]) -> list[AttemptInfo]:
    """Describe each attempt of the run in a folder, oldest first. It works beside a live run."""
    folder = Path(path).expanduser()
    info = read_run(folder)
    unfinished = "running" if info.status == "running" else "killed"
    try:
        entries = [with_heartbeat(folder, entry) for entry in info.attempts]
        return [_describe(entries, i, info.rewinds, unfinished) for i in range(len(entries))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HistoryError(
            f"The attempts in {folder / RUN_FILE} cannot be read ({error!r}). Restore that file."
        ) from error


def _describe(
    entries: Sequence[Entry], index: int, rewinds: Sequence[Entry], unfinished: str
) -> AttemptInfo:
    entry, before = entries[index], entries[index - 1] if index else None
    first, last = _from_step(entry), last_finished_step(entry)
    later = [each for each in entries[index + 1 :] if "evaluated_until" not in each]
    rewound_to = [each["step"] for each in rewinds if each["number"] > entry["number"]]
    kept = max(min([last, *map(_from_step, later), *rewound_to]) - first, 0)
    training = _seconds(entry["start"], _end(entry), less=entry.get("save_seconds"))
    restore = entry.get("restore_seconds")
    return AttemptInfo(
        number=entry["number"],
        outcome=entry["outcome"] or unfinished,
        reason=entry["reason"],
        start=entry["start"],
        end=_end(entry),
        from_step=first,
        to_step=last,
        steps=last - first,
        lost_steps=last - first - kept,
        resume_check=entry.get("resume_check", "unchecked") if entry["resumed_from"] else None,
        changes=_changes(before, entry) if before else {},
        training_seconds=training,
        save_seconds=entry.get("save_seconds"),
        restore_seconds=restore,
        between_seconds=_seconds(_end(before), entry["start"], less=restore) if before else 0.0,
        kept_seconds=training and round(training * kept / (last - first), 3) if kept else 0.0,
    )


def last_finished_step(entry: Entry) -> int:
    return max(int(entry.get("finished_step", entry.get("step", 0))), _from_step(entry))


def _from_step(entry: Entry) -> int:
    if "from_step" in entry:
        return int(entry["from_step"])
    # The first release recorded only the checkpoint's path.
    found = re.search(r"step-(\d+)[^/]*$", entry.get("resumed_from") or "")
    return int(found[1]) if found else 0


def _end(entry: Entry) -> str | None:
    end: str | None = entry["end"] or entry.get("last_seen")
    return end


def _seconds(start: str | None, end: str | None, *, less: float | None) -> float | None:
    since, until = seconds_of(start), seconds_of(end)
    if since is None or until is None:
        return None
    return round(max(until - since - (less or 0), 0.0), 3)  # two machines' clocks may disagree


def _changes(before: Entry, after: Entry) -> dict[str, tuple[Any, Any]]:
    # The first release recorded no hparams for each attempt.
    groups = [name for name in ("hparams", "versions") if name in before and name in after]
    old, new = _settings(before, groups), _settings(after, groups)
    pairs = {name: (old.get(name), new.get(name)) for name in old | new}
    return {name: pair for name, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}


def _settings(entry: Entry, groups: list[str]) -> dict[str, Any]:
    nested = {name: entry[name] for name in groups if entry[name]}
    commit = (entry.get("git") or {}).get("commit")
    return flatten_hparams(nested) | {"commit": commit, "world_size": entry.get("world_size", 1)}
